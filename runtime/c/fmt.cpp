// fmt's own compiled code, so that the library needs no libfmt where it runs.

#include <fmt/format-inl.h>
