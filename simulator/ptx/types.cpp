#include "simulator/ptx/types.h"

namespace gradplan::simulator {

std::optional<ScalarType> parse_scalar_type(std::string_view name) {
  using Kind = ScalarType::Kind;
  if (name == "pred") return kPredicate;
  if (name == "bf16") return ScalarType{Kind::brain_float, 16};
  if (name.empty()) return std::nullopt;

  const std::string_view width = name.substr(1);
  const uint8_t bits = width == "8" ? 8 : width == "16" ? 16 : width == "32" ? 32 : width == "64" ? 64 : 0;
  if (bits == 0 || name == "f8") return std::nullopt;
  switch (name[0]) {
    case 'b': return ScalarType{Kind::untyped, bits};
    case 'u': return ScalarType{Kind::unsigned_integer, bits};
    case 's': return ScalarType{Kind::signed_integer, bits};
    case 'f': return ScalarType{Kind::ieee_float, bits};
    default: return std::nullopt;
  }
}

std::optional<Space> parse_space(std::string_view name) {
  if (name == "global") return Space::global;
  if (name == "const") return Space::constant;
  if (name == "shared" || name == "shared::cta") return Space::shared;
  if (name == "local") return Space::local;
  if (name == "param" || name == "param::entry" || name == "param::func") return Space::parameter;
  if (name == "reg") return Space::registers;
  return std::nullopt;
}

const char* to_string(Space space) {
  switch (space) {
    case Space::generic: return "generic";
    case Space::global: return "global";
    case Space::constant: return "constant";
    case Space::shared: return "shared";
    case Space::local: return "local";
    case Space::parameter: return "parameter";
    case Space::registers: return "register";
  }
  return "unknown";
}

}  // namespace gradplan::simulator
