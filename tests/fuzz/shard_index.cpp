#include "runtime/io/formats.h"
#include "support/error.h"
#include "tests/fuzz/fuzz.h"

void gradplan::fuzz::exercise(const SharedBytes& input) {
  user_check(io::is_shard_index(input.text()), "another target has this format");
  io::parse_shard_index("fuzz", input);
}
