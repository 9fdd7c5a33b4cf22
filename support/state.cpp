#include "support/state.h"

#include <algorithm>
#include <array>

namespace gradplan {
namespace {

// In the order of the enumerations.
constexpr std::array<std::string_view, 6> kRoleNames{"parameter",      "buffer",  "optimizer",
                                                     "hyperparameter", "counter", "seed"};
constexpr std::array<std::string_view, 3> kInitializerNames{"constant", "uniform", "normal"};

template <class Enum, size_t N>
std::optional<Enum> find_name(const std::array<std::string_view, N>& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view to_string(StateRole role) { return kRoleNames.at(static_cast<size_t>(role)); }

std::optional<StateRole> parse_state_role(std::string_view name) {
  return find_name<StateRole>(kRoleNames, name);
}

std::string_view to_string(Initializer::Kind kind) { return kInitializerNames.at(static_cast<size_t>(kind)); }

std::optional<Initializer::Kind> parse_initializer_kind(std::string_view name) {
  return find_name<Initializer::Kind>(kInitializerNames, name);
}

}  // namespace gradplan
