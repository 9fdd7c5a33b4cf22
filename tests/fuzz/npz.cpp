#include "tests/fuzz/tensors.h"

void gradplan::fuzz::exercise(const SharedBytes& input) { read_tensors(input, io::is_npz); }
