#include <cstdio>

#include "support/file.h"
#include "tools/gradplan/buffer_table.h"
#include "tools/gradplan/commands.h"

namespace gradplan::commands {

void pack(const std::string& path, std::optional<int64_t> capacity) {
  constexpr int64_t kWork = 2'000'000'000;
  const BufferTable table = read_buffer_table(map_file(path).text(), path);
  const int64_t floor = passes::live_bytes(table.lifetimes, 1);
  user_check(floor <= capacity.value_or(floor), Location{path},
             "the buffers cannot fit in {}: {} are alive at once", capacity.value_or(0), floor);
  const passes::Packing packing = passes::pack(
      table.lifetimes, 1, {.work = kWork, .enough_bytes = capacity.value_or(0), .enough_waste = 0});
  user_check(packing.arena_bytes <= capacity.value_or(packing.arena_bytes), Location{path},
             "found no packing within {}; the best needs {}", capacity.value_or(0), packing.arena_bytes);
  write_standard_output(print_buffer_table(table, packing));
  std::fputs(
      fmt::format("packed into {}; at most {} are alive at once\n", packing.arena_bytes, floor).c_str(),
      stderr);
}

}  // namespace gradplan::commands
