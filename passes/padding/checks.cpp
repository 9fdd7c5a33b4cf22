#include "passes/padding/checks.h"

#include <regex>

#include "ir/builder.h"
#include "ir/conditions.h"
#include "ir/indexing.h"
#include "ir/non_finite.h"
#include "ir/ops.h"

namespace gradplan::passes {

using namespace ir;

namespace {

/// A message must not state a size that changes.
std::string subject_of(const Op& old, const Samples& samples) {
  const std::string& subject = old.attributes.text("subject");
  static const std::regex kNumber("[0-9]+");
  return samples.varies(old, "subject") ? std::regex_replace(subject, kNumber, "n") : subject;
}

}  // namespace

void check_padded(const Op& old, const Padded& integers, Value is_running, const Samples& samples,
                  Padding& padding) {
  Value x = padding.zeroed(padding.compact(integers)).value;
  if (is_running) x = where(is_running, x, 0.0);
  const Series limit = samples.attribute(old, "limit");
  const Ints& ignored = old.attributes.ints("ignored");
  if (is_fixed(limit)) {
    ir::check(x, limit[0], ignored, subject_of(old, samples));
    return;
  }
  x = convert(x, DType::i64);
  Value holds = ge(x, 0.0) & lt(x, padding.number(limit, x.type()));
  for (const int64_t each : ignored) holds = holds | eq(x, static_cast<double>(each));
  require(holds, subject_of(old, samples) + " {} is out of range", x);
}

void check_padded_position(const Op& old, Values operands, Value is_running, const Samples& samples,
                           Padding& padding) {
  if (is_running) operands[0] = where(is_running, operands[0], 0.0);
  if (samples.varies(old, "shape")) {
    Factors lengths;
    for (int64_t axis = 0; axis < std::ssize(old.attributes.ints("shape")); ++axis)
      lengths.push_back(samples.attribute(old, "shape", axis));
    const Value code = operands[0];
    const Value position = old.is(kCheckNonFinite) ? floor_div(code, 4.0) : maximum(code - 1.0, 0.0);
    const Value moved = padding.place_of(position, lengths) - position;
    operands[0] = code + moved * (old.is(kCheckNonFinite) ? 4.0 : 1.0);
  }
  Attributes attributes = old.attributes;
  attributes.set("subject", subject_of(old, samples));
  operands[0].builder().add(*old.def, operands, attributes);
}

}  // namespace gradplan::passes
