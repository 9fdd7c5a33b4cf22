#include "passes/loops/repeats.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/regions.h"
#include "passes/loops/slices.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using enum Repeat::Input::Kind;

// Bounds on the search: how many later ops like a trip's first one may start the next trip, and how far the
// start of a trip is moved in search of fewer carried bytes.
constexpr int64_t kMaxPeriods = 64;
constexpr int64_t kMaxShift = 256;
// So many trips show which inputs are invariant, which carried and which rows.
constexpr int64_t kTellingTrips = 3;
// Any large odd number.
constexpr uint64_t kHashBase = 0x9e3779b97f4a7c15;

/// Makes `key` equal for two ops that could be one op of a loop's body.
void write_signature(const Op& op, bool is_in_region, std::string& key) {
  key = op.def->name;
  key += is_in_region ? '+' : '-';
  append_key(key, std::ssize(op.operands));
  append_key(key, std::ssize(op.results));
  for (const Result& result : op.results) {
    key += static_cast<char>(result.type.dtype);
    append_key(key, result.type.shape);
  }
  for (const Block& region : op.regions) append_key(key, std::ssize(region));
  if (op.is(kConstant) || op.is(kSlice)) return;
  for (const AttributeSpec& spec : op.def->attributes) append_key(key, op.attributes.at(spec.name));
}

/// Whether the op must stay out of a loop. A loop's gradient would repeat its collectives, and its trips
/// could share no bucket.
bool is_interface(const Op& op, bool is_in_region) {
  return op.is(kInput) || op.is(kRead) || is_collective(op) || op.is(kParameterGradient) ||
         (!is_in_region && op.def->is_pinned() && !is_data_check(op));
}

/// A float scalar that is computed or read may be a layer's own weight.
bool is_number(Value value) { return value.rank() == 0 && (value.is(kInput) || is_integer(value.dtype())); }

int64_t carried_bytes(const Repeat& repeat) {
  int64_t bytes = 0;
  for (const Repeat::Input& input : repeat.inputs)
    bytes += input.kind == carried ? input.by_trip[0].type().bytes() : 0;
  return bytes;
}

class Finder {
 public:
  Finder(const Block& block, const GradInputs& grad_inputs) : grad_inputs_(grad_inputs) {
    std::ranges::copy(all_ops(block), std::back_inserter(ops_));
    positions_.reserve(ops_.size());
    std::unordered_map<std::string, int64_t> numbers;
    std::string key;
    for (int64_t i = 0; i < std::ssize(ops_); ++i) {
      const bool is_in_region = ops_[i] != block[starts_.size() - 1].get();
      if (!is_in_region) starts_.push_back(i + 1);
      positions_[ops_[i]] = i;
      write_signature(*ops_[i], is_in_region, key);
      signatures_.push_back(numbers.try_emplace(key, numbers.size()).first->second);
      hashes_before_.push_back(hashes_before_.back() * kHashBase + signatures_.back());
      powers_.push_back(powers_.back() * kHashBase);
      interfaces_before_.push_back(interfaces_before_.back() +
                                   (is_interface(*ops_[i], is_in_region) ? 1 : 0));
    }
    starts_by_signature_.resize(numbers.size());
    for (const int64_t start : std::span(starts_).first(block.size()))
      starts_by_signature_[signatures_[start]].push_back(start);
    for (int64_t i = 0; i < std::ssize(ops_); ++i) {
      if (!ops_[i]->is(kGrad)) continue;
      for (const Value input : inputs_of(*ops_[i])) last_grads_[input] = i;
    }
  }

  std::vector<Repeat> find() const {
    std::vector<Repeat> found;
    for (auto start = starts_.begin(); *start < std::ssize(ops_);) {
      stop_if_cancelled();
      std::optional<Repeat> repeat = longest_at(*start);
      if (!repeat) {
        ++start;
        continue;
      }
      found.push_back(shifted(std::move(*repeat), start));
      start = std::ranges::lower_bound(starts_, positions_.at(found.back().ops.back()) + 1);
    }
    return found;
  }

 private:
  /// With its cuts, which are meant by identity too.
  static std::span<const Value> inputs_of(const Op& grad) {
    return std::span(grad.operands).subspan(2 * grad.attributes.integer("outputs"));
  }

  /// -1 for a value from outside the block.
  int64_t position_of(Value value) const {
    const auto found = positions_.find(&value.op());
    return found != positions_.end() ? found->second : -1;
  }

  Value moved(Value value, int64_t distance) const {
    return ops_[position_of(value) + distance]->result(value.operator->() - value.op().results.data());
  }

  /// Whether `trips` runs of `period` ops may be alike, by their hashes, and hold no interface. It takes
  /// constant time, and rules out nearly every start and period.
  bool may_repeat(int64_t start, int64_t period, int64_t trips) const {
    const int64_t length = (trips - 1) * period;
    const auto hash_from = [&](int64_t first) {
      return hashes_before_[first + length] - hashes_before_[first] * powers_[length];
    };
    return start + trips * period <= std::ssize(ops_) &&
           interfaces_before_[start + 2 * period] == interfaces_before_[start + period] &&
           hash_from(start) == hash_from(start + period);
  }

  std::optional<Repeat> longest_at(int64_t start) const {
    const Ints& alike = starts_by_signature_[signatures_[start]];
    std::optional<Repeat> best;
    for (const int64_t next : std::ranges::subrange(std::ranges::upper_bound(alike, start), alike.end()) |
                                  std::views::take(kMaxPeriods)) {
      const int64_t period = next - start;
      if (start + period * kMinRolledTrips > std::ssize(ops_)) break;
      if (!may_repeat(start, period, kMinRolledTrips)) continue;
      if (best && period % best->period() == 0 && period < std::ssize(best->ops)) continue;
      std::optional<Repeat> repeat = match(start, period, INT64_MAX);
      if (repeat && repeat->trips >= kMinRolledTrips && (!best || repeat->ops.size() > best->ops.size()))
        best = std::move(repeat);
    }
    return best;
  }

  /// If the first trip is unlike the others, the repeat is found in the middle of it. All that is carried
  /// gets kept for the gradient, so it pays to cut the trips where little is alive.
  Repeat shifted(Repeat repeat, Ints::const_iterator start) const {
    const int64_t period = repeat.period();
    int64_t best = *start;
    int64_t fewest = carried_bytes(repeat);
    for (auto later = start + 1; *later < *start + std::min(period, kMaxShift); ++later) {
      const std::optional<Repeat> other = match(*later, period, kTellingTrips);
      if (!other || carried_bytes(*other) >= fewest) continue;
      best = *later;
      fewest = carried_bytes(*other);
    }
    return best == *start ? std::move(repeat) : *match(best, period, INT64_MAX);
  }

  std::optional<Repeat> match(int64_t start, int64_t period, int64_t max_trips) const {
    const auto is_alike = [&](int64_t trip) {
      const auto first = signatures_.begin() + start;
      return start + (trip + 1) * period <= std::ssize(ops_) &&
             std::equal(first, first + period, first + trip * period);
    };
    if (!may_repeat(start, period, kTellingTrips)) return std::nullopt;
    const auto model = std::span(ops_).subspan(start + period, period);
    const auto computes = [](const Op* op) {
      return op->def->kind != OpKind::movement && op->def->kind != OpKind::source;
    };
    if (std::ranges::none_of(model, computes)) return std::nullopt;

    Repeat repeat;
    const std::optional<ValueMap<size_t>> inputs = classify_inputs(start, period, repeat);
    if (!inputs || !is_alike(1)) return std::nullopt;
    std::map<int64_t, std::optional<int64_t>> varying;
    while (repeat.trips < max_trips && is_alike(repeat.trips) &&
           add_trip(start, period, *inputs, repeat, varying))
      ++repeat.trips;
    if (repeat.trips < kTellingTrips) return std::nullopt;
    for (Repeat::Input& input : repeat.inputs) input.by_trip.resize(repeat.trips);
    for (const auto& [position, axis] : varying) repeat.varying.push_back({position, axis});
    repeat.ops.assign(ops_.begin() + start, ops_.begin() + start + repeat.trips * period);
    return keeps_gradients(repeat) ? std::optional(std::move(repeat)) : std::nullopt;
  }

  /// Lists the repeat's inputs, and gives the number of each by its value in the model. It gives up at the
  /// first that no loop could supply, such as a layer's own weight.
  std::optional<ValueMap<size_t>> classify_inputs(int64_t start, int64_t period, Repeat& repeat) const {
    ValueMap<size_t> numbers;
    for (int64_t at = start + period; at < start + 2 * period; ++at) {
      if (signatures_[at] != signatures_[at + period]) return std::nullopt;
      for (size_t i = 0; i < ops_[at]->operands.size(); ++i) {
        const Value value = ops_[at]->operands[i];
        if (position_of(value) >= start + period || !numbers.emplace(value, numbers.size()).second) continue;
        const bool changes = ops_[at + period]->operands[i] != value;
        repeat.inputs.push_back({position_of(value) >= start ? carried : changes ? row : invariant});
        if (repeat.inputs.back().kind != row || slice_behind(value) != nullptr) continue;
        if (!is_number(value)) return std::nullopt;
        repeat.inputs.back().kind = number;
      }
    }
    return numbers;
  }

  /// Whether the next trip uses its values as the model does.
  bool add_trip(int64_t start, int64_t period, const ValueMap<size_t>& inputs, Repeat& repeat,
                std::map<int64_t, std::optional<int64_t>>& varying) const {
    const int64_t trip = repeat.trips;
    const int64_t distance = (trip - 1) * period;
    const auto fits = [&](Repeat::Input& input, Value in_model, Value value) {
      if (std::ssize(input.by_trip) > trip) return input.by_trip[trip] == value;
      input.by_trip.push_back(value);
      if (input.kind == invariant) return value == in_model;
      if (input.kind == carried && trip > 0) return value == moved(in_model, distance);
      if (value.type() != in_model.type() || position_of(value) >= start) return false;
      if (input.kind == carried) return true;
      if (input.kind == number) return is_number(value) && !is_grad_input(grad_inputs_, value);
      const Op* first = slice_behind(in_model);
      const Op* other = slice_behind(value);
      return first != nullptr && other != nullptr && first->operands == other->operands &&
             start_apart(*first, *other, input.axis) && !is_grad_input(grad_inputs_, value);
    };
    for (int64_t position = 0; position < period; ++position) {
      const Op& model = *ops_[start + period + position];
      const Op& op = *ops_[start + trip * period + position];
      for (size_t i = 0; i < op.operands.size(); ++i) {
        const auto input = inputs.find(model.operands[i]);
        if (input == inputs.end() ? op.operands[i] != moved(model.operands[i], distance)
                                  : !fits(repeat.inputs[input->second], model.operands[i], op.operands[i]))
          return false;
      }
      for (const Value result : op.all_results()) {
        const auto grad = last_grads_.find(result);
        // A `grad` after the block, if this is a checkpoint, differentiates by the checkpoint's own results.
        if (grad != last_grads_.end() && grad->second >= start + (trip + 1) * period) return false;
      }
      if (op.is(kConstant) && to_string(op.attributes.at("value")) != to_string(model.attributes.at("value")))
        varying[position];
      if (op.is(kSlice) && op.attributes.entries() != model.attributes.entries() &&
          !start_apart(model, op, varying[position]))
        return false;
    }
    std::erase_if(varying,
                  [&](const auto& entry) { return ops_[start + entry.first]->is(kSlice) && !entry.second; });
    return true;
  }

  /// A `grad` in a loop takes the loop's arguments as given. That is right for one by a value of its own
  /// trip. One by an earlier value must not reach that through an argument.
  bool keeps_gradients(const Repeat& repeat) const {
    GradInputs through_arguments;
    const auto add_argument = [&](Value argument, Value source) {
      if (is_float(source.dtype()) && (!source.is(kInput) || grad_inputs_.contains(source)))
        through_arguments.insert(argument);
    };
    for (const Repeat::Input& input : repeat.inputs) {
      const Value value = input.by_trip[1];
      if (input.kind != invariant)
        add_argument(value, input.kind == row ? slice_behind(value)->operands[0] : value);
    }
    for (const Repeat::Varying& each : repeat.varying) {
      const Op& op = repeat.at(1, each.position);
      if (op.is(kSlice)) add_argument(op.result(), op.operands[0]);
    }
    const auto is_reached = [&](Value value) { return through_arguments.contains(value); };
    const int64_t model_start = positions_.at(&repeat.at(1, 0));
    for (int64_t position = 0; position < repeat.period(); ++position) {
      const Op& op = repeat.at(1, position);
      if (op.is(kGrad) &&
          std::ranges::any_of(std::span(op.operands).first(op.attributes.integer("outputs")), is_reached) &&
          std::ranges::any_of(inputs_of(op), [&](Value input) { return position_of(input) < model_start; }))
        return false;
      bool reached = false;
      for_each_use(op, [&](Value use) { reached |= is_reached(use); });
      if (reached && !op.is(kStopGradient))
        std::ranges::copy(op.all_results(), std::inserter(through_arguments, through_arguments.end()));
    }
    return true;
  }

  const GradInputs& grad_inputs_;
  std::vector<const Op*> ops_;
  std::unordered_map<const Op*, int64_t> positions_;
  Ints signatures_;
  Ints interfaces_before_{0};
  std::vector<uint64_t> hashes_before_{0};  ///< Of the signatures, as a polynomial in kHashBase.
  std::vector<uint64_t> powers_{1};
  Ints starts_{0};  ///< Of each of the block's own ops with its regions, and then the end.
  std::vector<Ints> starts_by_signature_;
  ValueMap<int64_t> last_grads_;
};

}  // namespace

std::vector<Repeat> find_repeats(const Block& block, const GradInputs& grad_inputs) {
  if (std::ssize(block) < kMinRolledTrips) return {};
  return Finder(block, grad_inputs).find();
}

}  // namespace gradplan::passes
