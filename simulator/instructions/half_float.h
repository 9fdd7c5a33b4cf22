#pragma once

#include <optional>

#include "simulator/instructions/decoder.h"

/// f16 and bf16. A `long double` holds every source of a conversion exactly, so each rounds once.
namespace gradplan::simulator {

using Exact = long double;

Exact decode_half(ScalarType type, Bits bits);
/// The host must be in the mode of `rounding`.
Bits encode_half(ScalarType type, Rounding rounding, Exact value);

/// Takes `.f16x2` or `.bf16x2`, and returns the type of its halves.
std::optional<ScalarType> take_half_pair(Decoding& decoding);

}  // namespace gradplan::simulator
