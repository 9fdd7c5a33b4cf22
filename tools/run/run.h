#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

namespace gradplan::run {

/// A `--set` value. An integer stays one, since a double cannot hold them all.
using Number = std::variant<int64_t, double>;

/// The command line, which docs/running.md describes.
struct Arguments {
  std::string plan;
  std::optional<std::string> entry;
  std::map<std::string, std::string> inputs;
  std::map<std::string, Number> settings;
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  std::optional<std::string> state;
  bool partial_state = false;
  std::optional<std::string> save_state;
  std::optional<int64_t> save_every;
  std::optional<std::string> output;
  std::optional<uint64_t> seed;
  std::optional<int> threads;
  std::optional<int> timeout;
  std::optional<std::string> trace;
  std::optional<std::string> pin;
  bool profile = false;
};

/// Does what the arguments ask. Whatever can be refused is refused before the first step.
void run(const Arguments& arguments);

}  // namespace gradplan::run
