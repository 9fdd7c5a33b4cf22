#include "tools/run/divergence.h"

#include <cmath>
#include <cstring>

#include "plan/launches.h"
#include "tools/run/state_names.h"

namespace gradplan::run {
namespace {

/// A step that a GradScaler skips does no harm, and nor does a NaN loss with finite gradients, as when every
/// label is ignored. But so many in a row mean that the weights give nothing else.
constexpr int64_t kMaxBadLosses = 20;

constexpr unsigned kNan = 1;
constexpr unsigned kInfinity = 2;

unsigned kind_of(double value) {
  if (std::isfinite(value)) return 0;
  return std::isnan(value) ? kNan : kInfinity;
}

/// Quick, since it needs no conversion: a float that is not finite has every bit of its exponent set.
template <class Bits>
bool has_full_exponent(std::span<const std::byte> bytes, Bits exponent) {
  Bits found = 0;
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[offset], sizeof bits);
    found |= (bits & exponent) == exponent;
  }
  return found != 0;
}

bool is_finite(std::span<const std::byte> bytes, DType dtype) {
  if (dtype == DType::f64) return !has_full_exponent<uint64_t>(bytes, 0x7ff0'0000'0000'0000);
  if (dtype == DType::f32) return !has_full_exponent<uint32_t>(bytes, 0x7f80'0000);
  return !has_full_exponent<uint16_t>(bytes, dtype == DType::bf16 ? 0x7f80 : 0x7c00);
}

unsigned kinds_among(std::span<const std::byte> bytes, DType dtype) {
  if (is_finite(bytes, dtype)) return 0;
  const io::Encoding encoding = io::encoding_of(dtype);
  unsigned kinds = 0;
  for (size_t offset = 0; offset < bytes.size(); offset += encoding.bytes)
    kinds |= kind_of(io::element_value(&bytes[offset], encoding));
  return kinds;
}

unsigned kinds_at_first(const plan::StateSlot& slot) {
  if (slot.initial.view.empty()) return kind_of(slot.variable.initializer.a);
  unsigned kinds = 0;
  slot.initial.stream([&](size_t, std::span<const std::byte> chunk) {
    kinds |= kinds_among(chunk, slot.variable.type.dtype);
  });
  return kinds;
}

bool is_scalers(const plan::StateSlot& slot) { return slot.variable.name.ends_with("growth_tracker"); }

}  // namespace

Divergence::Divergence(runtime::Instance& instance, const plan::Entry& entry)
    : instance_(instance),
      plan_(instance.plan()),
      is_written_(plan::written_state(plan_, entry.variants[0])),
      admitted_(plan_.state.size()) {
  for (size_t slot = 0; slot < is_written_.size(); ++slot) {
    if (is_written_[slot] && is_scalers(plan_.state[slot])) skips_bad_steps_ = true;
  }
}

std::string Divergence::admit_loaded_state() {
  std::string first;
  for (size_t slot = 0; slot < plan_.state.size(); ++slot) {
    admitted_[slot] = kinds_in(slot);
    if (first.empty() && plan_.state[slot].variable.role != StateRole::buffer)
      first = fault(slot, admitted_[slot] & kNan);
  }
  return first;
}

std::string Divergence::check_state() {
  std::string first;
  for (size_t slot = 0; slot < plan_.state.size(); ++slot) {
    // Reading sharded state is a collective, so a rank that has found a fault must go on reading too.
    const Kinds kinds = is_written_[slot] ? kinds_in(slot) : 0;
    if (first.empty()) first = fault(slot, kinds & ~admitted_[slot]);
  }
  return first;
}

std::string Divergence::check_loss(double loss) {
  bad_losses_ = std::isfinite(loss) ? 0 : bad_losses_ + 1;
  if (bad_losses_ <= (skips_bad_steps_ || std::isnan(loss) ? kMaxBadLosses : 0)) return "";
  return fmt::format("the loss is {}{}", std::isnan(loss) ? std::abs(loss) : loss,
                     bad_losses_ > 1 ? fmt::format(", after {} such steps,", bad_losses_ - 1) : "");
}

Divergence::Kinds Divergence::kinds_in(size_t slot) {
  const StateVariable& variable = plan_.state[slot].variable;
  if (!is_saved(variable) || !is_float(variable.type.dtype)) return 0;
  Kinds kinds = 0;
  instance_.read_state(variable.name, [&](std::span<const std::byte> piece) {
    kinds |= kinds_among(piece, variable.type.dtype);
  });
  return kinds;
}

std::string Divergence::fault(size_t slot, Kinds kinds) const {
  if (kinds != 0) kinds &= ~kinds_at_first(plan_.state[slot]);
  if (kinds == 0) return "";
  return fmt::format("'{}' holds {}", plan_.state[slot].variable.name, (kinds & kNan) != 0 ? "nan" : "inf");
}

}  // namespace gradplan::run
