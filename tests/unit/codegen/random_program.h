#pragma once

#include <cstdint>
#include <string>

namespace gradplan::test {

enum class Family : uint8_t {
  ordinary,  ///< Any ops, with derivatives to the third order, state and checks.
  pauses,    ///< Mostly ordinary, with pauses anywhere, and inputs and state that arrive as late as they may.
  convolutions,
  large_contraction,
  huge,  ///< Ordinary, but with shapes too large to run.
};

/// The text of a module with one function.
std::string random_program(uint64_t seed, Family family);

}  // namespace gradplan::test
