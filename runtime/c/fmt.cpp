// fmt's own compiled code, so that the library needs no libfmt where it runs.

#include <fmt/format-inl.h>

// The only templates that fmt's headers leave to its library, and that the runtime uses.
template char fmt::detail::decimal_point_impl<char>(fmt::detail::locale_ref);
template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl<char>(
    fmt::detail::locale_ref);
