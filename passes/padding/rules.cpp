#include "passes/padding/rules.h"

#include <limits>
#include <ranges>

#include "ir/attention.h"
#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/non_finite.h"
#include "ir/op_def.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/tables.h"
#include "passes/padding/checks.h"
#include "passes/padding/movement.h"
#include "passes/padding/padded.h"
#include "passes/padding/resampling.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using Paddeds = std::vector<Padded>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_convolution(const Op& op) { return op.is(kConv) || op.is(kConvInputGrad) || op.is(kConvWeightGrad); }
bool keeps_zeros(const Op& op) { return op.is(kReshape) || op.is(kTranspose) || op.is(kConvert); }

/// The attributes that a rule can follow from size to size.
bool may_vary(const Op& op, std::string_view attribute, const Samples& samples) {
  if (op.is(kWindow) || op.is(kWindowSum)) {  // as in global pooling
    const Series windows =
        samples.length(op.is(kWindow) ? op.result() : op.operands[0], op.attributes.integer("axis"));
    return attribute != "dilation" && is_fixed(windows) && windows[0] == 1;
  }
  if (op.is(kPad)) return attribute != "value";
  return op.def->kind == OpKind::effect || contains(std::array{&kConstant, &kResample, &kSlice}, op.def) ||
         attribute == "count" || attribute == "trips";
}

Values values_of(const Paddeds& paddeds) {
  Values values;
  for (const Padded& each : paddeds) values.push_back(each.value);
  return values;
}

class Padder {
 public:
  Padder(Function& function, const Samples& samples, const std::vector<VaryingSize>& sizes)
      : samples_(samples),
        wanted_zeroed_(find_wanted_zeroed(function)),
        rewriter_(function),
        padding_(declare(sizes)) {}

  std::vector<PaddedPort> run() {
    std::vector<PaddedPort> ports;
    for (const auto& op : rewriter_.old_body()) {
      rewriter_.rewrite(*op, rule_);
      if (!op->is(kInput) && !op->is(kOutput)) continue;
      const Value value = op->is(kInput) ? op->result() : op->operands[0];
      for (int64_t axis = 0; axis < value.rank(); ++axis) {
        if (const Series length = samples_.length(value, axis); !is_fixed(length))
          ports.push_back({op->attributes.text("name"), op->is(kOutput), axis, padding_.formula_of(length)});
      }
    }
    return ports;
  }

 private:
  Padding declare(const std::vector<VaryingSize>& sizes) {
    std::vector<Series> series;
    Values values;
    for (const VaryingSize& size : sizes) {
      const auto has_its_name = [&](const auto& op) {
        return op->is(kInput) && op->attributes.text("name") == size.name;
      };
      user_check(std::ranges::none_of(rewriter_.old_body(), has_its_name),
                 "'{}' names both a size and an input", size.name);
      series.push_back(size.series);
      values.push_back(input(builder(), size.name, {DType::i64, {}}));
      if (size.after > 0) set_arrival(values.back(), size.after);
    }
    return {series, values};
  }

  /// A product's operands are stored. If all of their users take them zeroed, they are stored only once.
  IdSet find_wanted_zeroed(const Function& function) const {
    IdSet wanted;
    const std::vector<Op*> ops = all_ops(function.body);
    for (const Op* op : ops | std::views::reverse) {
      const auto sums_padding = [&](const AxisLink& link) {
        return link.kind != AxisLink::Kind::kept && varies(*op, link);
      };
      const bool is_product = op->is(kDot) || is_convolution(*op);
      if ((is_product && std::ranges::any_of(op->def->axes(*op), sums_padding)) ||
          (keeps_zeros(*op) && wanted.contains(op->result()))) {
        for (const Value operand : op->operands) wanted.insert(operand);
      }
    }
    return wanted;
  }

  Builder& builder() { return rewriter_.builder(); }

  std::vector<Series> lengths_of(Value old) const {
    std::vector<Series> lengths;
    lengths.reserve(old.rank());
    for (int64_t axis = 0; axis < old.rank(); ++axis) lengths.push_back(samples_.length(old, axis));
    return lengths;
  }

  /// For a value whose padding is all at the ends of its axes.
  Padded as_compact(Value old, Value value, bool is_uniform = false) const {
    Padded padded{value, {}};
    for (const Series& length : lengths_of(old)) padded.axes.push_back({{length}, is_uniform});
    return padded;
  }

  Paddeds as_compact(const Op& old, const Values& values) const {
    Paddeds results;
    for (size_t i = 0; i < values.size(); ++i) results.push_back(as_compact(old.result(i), values[i]));
    return results;
  }

  Paddeds operands_of(const Op& old) const {
    Paddeds operands;
    for (const Value operand : old.operands) {
      const auto found = paddeds_.find(operand);
      operands.push_back(found != paddeds_.end()
                             ? Padded{rewriter_[operand], found->second.axes, found->second.is_zeroed}
                             : as_compact(operand, rewriter_[operand]));
    }
    return operands;
  }

  Values compact_operands_of(const Op& old) {
    Values values;
    for (const Padded& operand : operands_of(old)) values.push_back(padding_.compact(operand).value);
    return values;
  }

  std::optional<Values> rewrite(const Op& old) {
    padding_.work_on(old);
    bool has_varying_attribute = false;
    for (const auto& [name, attribute] : old.attributes.entries()) {
      if (!samples_.varies(old, name)) continue;
      if (!may_vary(old, name, samples_)) refuse_padding(old, fmt::format("its {} changes with them", name));
      has_varying_attribute = true;
    }
    const bool is_guarded = is_data_check(old) && is_running_;
    if (!has_varying_attribute && !is_guarded && old.regions.empty() && !samples_.has_varying_shapes(old))
      return std::nullopt;
    for (const Value result : old.all_results()) {
      for (const Series& length : lengths_of(result)) padding_.admit(length);
    }
    Paddeds results = pad(old, operands_of(old));
    for (size_t i = 0; i < results.size(); ++i) {
      const auto is_free = [](const PaddedAxis& axis) { return axis.is_uniform && axis.varies(); };
      if (wanted_zeroed_.contains(old.result(i)) && !old.is(kArgument) &&
          std::ranges::none_of(results[i].axes, is_free))
        results[i] = padding_.zeroed(results[i]);
      paddeds_[old.result(i)] = results[i];
    }
    return values_of(results);
  }

  Paddeds pad(const Op& old, Paddeds in) {
    if (old.is(kConstant)) return {as_compact(old.result(), constant_of(old), true)};
    if (old.is(kInput) || old.is(kArgument)) return as_compact(old, builder().add_like(old, {}));
    if (old.is(kIota)) {
      Padded result = as_compact(old.result(), builder().add_like(old, {})[0], true);
      result.axes[old.attributes.integer("axis")].is_uniform = false;
      return {result};
    }
    if (old.is(kReshape)) return {padding_.reshaped(in[0], lengths_of(old.result()))};
    if (old.is(kForget)) return as_compact(old, builder().add_like(old, values_of(in)));
    if (old.is(kOutput) || old.is(kPause))
      return as_compact(old, builder().add_like(old, compact_operands_of(old)));
    if (old.is(kCheck)) {
      check_padded(old, in[0], is_running_, samples_, padding_);
      return {};
    }
    if (old.is(kCheckCondition) || old.is(kCheckNonFinite)) {
      check_padded_position(old, values_of(in), is_running_, samples_, padding_);
      return {};
    }
    if (old.is(kScan)) return as_compact(old, scan_of(old));
    if (old.is(kCond)) {
      const auto branch = [&](size_t index) {
        return [this, &old, index] { return yields_of(old.regions[index], {}); };
      };
      return as_compact(old, cond(in[0].value, branch(0), branch(1)));
    }
    if (old.is(kAttention) || old.is(kAttentionGrad)) return attention_of(old, in);
    if (old.is(kCumsum)) {
      Padded x = padding_.filled(in[0], {old.attributes.integer("axis")}, 0);
      return {{builder().add_like(old, {x.value})[0], x.axes}};
    }
    if (old.is(kVariable) || old.is(kStopGradient) || old.is(kUnshared)) return {in[0]};
    if (!old.def->axes || old.is(kTensor) || is_collective(old)) refuse_padding(old, "it takes no padding");
    return {along_links(old, std::move(in))};
  }

  Value constant_of(const Op& old) {
    if (!samples_.varies(old, "value")) return builder().add_like(old, {})[0];
    if (!is_float(old.type().dtype)) return padding_.number(samples_.attribute(old, "value"), old.type());
    std::vector<double> numbers;
    for (const Op* peer : samples_.peers(old)) numbers.push_back(constant_value(peer->result())->real);
    return padding_.number(numbers, old.type());
  }

  // Ops that say how their axes pass through them

  std::vector<Series> lengths_of(const Op& old, const AxisLink& link) const {
    std::vector<Series> lengths;
    if (link.result_axis != kNoAxis) lengths.push_back(samples_.length(old.result(), link.result_axis));
    for (size_t i = 0; i < link.operand_axes.size(); ++i) {
      if (link.operand_axes[i] != kNoAxis)
        lengths.push_back(samples_.length(old.operands[i], link.operand_axes[i]));
    }
    return lengths;
  }

  bool varies(const Op& old, const AxisLink& link) const {
    return !std::ranges::all_of(lengths_of(old, link), is_fixed);
  }

  /// Gives these axes of the operands the same factors.
  PaddedAxis align(Paddeds& in, const Ints& axes, const Series& length) {
    PaddedAxis common{{length}, true};
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i] == kNoAxis || in[i].axes[axes[i]].is_uniform) continue;
      // Gaps come from the large values. A compact axis is more often an index or a label.
      if (common.is_uniform || common.factors.size() == 1) common = in[i].axes[axes[i]];
    }
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i] != kNoAxis) in[i] = padding_.refactored(in[i], axes[i], common.factors);
    }
    return common;
  }

  Padded along_links(const Op& old, Paddeds in) {
    Padded result = as_compact(old.result(), {});
    std::vector<Ints> reduced(in.size());
    for (AxisLink link : old.def->axes(old)) {
      const std::vector<Series> lengths = lengths_of(old, link);
      const bool are_equal = std::ranges::count(lengths, lengths[0]) == std::ssize(lengths);
      if (link.kind == AxisLink::Kind::kept && are_equal) {
        result.axes[link.result_axis] = align(in, link.operand_axes, lengths[0]);
        continue;
      }
      if (link.kind == AxisLink::Kind::reduced) {
        align(in, link.operand_axes, lengths[0]);
      } else if (is_scatter(old)) {
        in[0] = padding_.compact(in[0], link.result_axis);
        link.operand_axes[0] = kNoAxis;
        align(in, link.operand_axes, lengths.back());
        in[1] = padding_.filled(signed_indices(in[1]), {link.result_axis}, -1);
        continue;
      }
      for (size_t i = 0; i < in.size(); ++i) {
        if (link.operand_axes[i] == kNoAxis) continue;
        if (link.kind != AxisLink::Kind::reduced) in[i] = padding_.compact(in[i], link.operand_axes[i]);
        reduced[i].push_back(link.operand_axes[i]);
      }
    }
    if (const std::optional<double> fill = fill_for(old)) {
      for (size_t i = 0; i < in.size(); ++i) in[i] = padding_.filled(in[i], reduced[i], *fill);
    }
    result.value = build(old, in);
    result.is_zeroed = keeps_zeros(old) && in[0].is_zeroed;
    return result;
  }

  static Padded signed_indices(Padded index) {
    if (index.value.dtype() == DType::u8) index.value = convert(index.value, DType::i32);
    return index;
  }

  /// What changes nothing along the axes that the op reduces or mixes. Nothing if it never reads there.
  static std::optional<double> fill_for(const Op& old) {
    if (old.is(kPad)) return value_of_pad(old);
    if (old.is(kArgsort)) {  // the sort is stable, so the padding stays behind its equals
      const DType dtype = old.operands[0].dtype();
      const bool descends = old.attributes.integer("descending") != 0;
      if (dtype == DType::boolean) return descends ? 0 : 1;
      if (is_float(dtype) && !descends) return std::numeric_limits<double>::quiet_NaN();
      return identity_of(descends ? kMaximum : kMinimum, dtype);
    }
    if (is_scatter(old) || old.is(kResample)) return std::nullopt;
    if (old.def->kind != OpKind::reduction && old.def->kind != OpKind::contraction) return std::nullopt;
    return identity_of(combiner_of(*old.def), old.type().dtype);
  }

  /// The operands' mixed axes are compact.
  Value build(const Op& old, const Paddeds& in) {
    Values operands = values_of(in);
    if (old.is(kSlice)) return slice_padded(old, operands[0], samples_, padding_);
    if (old.is(kPad)) return pad_padded(old, operands[0], samples_, padding_);
    if (old.is(kResample)) return resample_padded(old, operands[0], samples_, padding_);
    if (old.is(kGather)) {
      const Series length = samples_.length(old.operands[0], old.attributes.integer("axis"));
      if (!is_fixed(length)) {
        const Value index = signed_indices(in[1]).value;
        operands[1] = select(lt(index, padding_.number(length, index.type())), index, -1.0);
      }
    }
    const Value result = builder().add_like(old, operands)[0];
    return old.is(kConcat) ? without_gaps(old, result, samples_, padding_) : result;
  }

  Paddeds attention_of(const Op& old, Paddeds in) {
    const bool is_grad = old.is(kAttentionGrad);
    const size_t mask = is_grad ? 4 : 3;
    const int64_t rows = in[0].value.rank() - 2;
    Paddeds results = as_compact(old, Values(old.results.size()));
    for (int64_t axis = 0; axis < rows; ++axis) {
      const PaddedAxis common = align(in, Ints(in.size(), axis), samples_.length(old.result(), axis));
      for (Padded& result : results) result.axes[axis] = common;
    }
    for (Padded& each : in) each = padding_.compact(padding_.compact(each, rows), rows + 1);
    Scoring scoring = scoring_of(old, values_of(in));
    if (scoring.kept) in.pop_back();  // it only ever multiplies finite weights
    const bool sees_padding = !scoring.causal || in[0].axes[rows].factors != in[1].axes[rows].factors;
    if (!scoring.mask && sees_padding && in[1].axes[rows].varies()) {
      Shape shape = in[0].value.shape();
      shape.back() = in[1].value.shape()[rows];
      in.push_back({constant(builder(), {in[0].value.dtype(), shape}, 0.0), in[0].axes});
      in.back().axes.back() = in[1].axes[rows];
    }
    for (size_t i = is_grad ? 0 : 1; i < (is_grad ? in.size() : mask); ++i)
      in[i] = padding_.filled(in[i], {rows}, 0);
    if (in.size() > mask) scoring.mask = padding_.filled(in[mask], {rows + 1}, -kInfinity).value;
    const Values x = values_of(in);
    const Values values = is_grad ? attention_grad(x[0], x[1], x[2], x[3], scoring)
                                  : Values{attention(x[0], x[1], x[2], scoring)};
    for (size_t i = 0; i < values.size(); ++i) results[i].value = values[i];
    return results;
  }

  // Regions

  Values yields_of(const Block& region, const Values& arguments) {
    rewriter_.rewrite_region(region, arguments, rule_);
    return compact_operands_of(*region.back());
  }

  /// The trips in the padding leave the carried values as they are.
  Values scan_of(const Op& old) {
    const Values operands = compact_operands_of(old);
    const Series trips = samples_.attribute(old, "trips");
    const int64_t carried = old.attributes.integer("carried");
    Values rows(operands.begin() + carried, operands.end());
    padding_.admit(trips);
    if (!is_fixed(trips)) rows.push_back(padding_.is_element({trips}));
    const auto body = [&](Values arguments) {
      if (is_fixed(trips)) return yields_of(old.regions[0], arguments);
      const Value is_real = arguments.back();
      arguments.pop_back();
      const Value outer = std::exchange(is_running_, is_running_ ? is_running_ & is_real : is_real);
      Values yields = yields_of(old.regions[0], arguments);
      is_running_ = outer;
      for (int64_t i = 0; i < carried; ++i) yields[i] = where(is_real, yields[i], arguments[i]);
      return yields;
    };
    return scan(builder(), trips[0], {operands.begin(), operands.begin() + carried}, rows, body,
                old.attributes.integer("reverse") != 0);
  }

  const Samples& samples_;
  IdSet wanted_zeroed_;
  Rewriter rewriter_;
  Padding padding_;
  Rewriter::Rule rule_ = [this](Rewriter&, const Op& old, const Values&) { return rewrite(old); };
  ValueMap<Padded> paddeds_;  ///< By the old value.
  Value is_running_;          ///< Within scans whose trips vary: whether these trips are real.
};

}  // namespace

bool is_padded_whole(const Op& composite, const Samples& samples) {
  if (!composite.is(kAttention) && !composite.is(kAttentionGrad)) return composite.is(kCumsum);
  const auto has_fixed_width = [&](Value x) { return is_fixed(samples.length(x, x.rank() - 1)); };
  return std::ranges::all_of(std::span(composite.operands).first(3), has_fixed_width);
}

std::vector<PaddedPort> apply_padding(Function& function, const Samples& samples,
                                      const std::vector<VaryingSize>& sizes) {
  std::vector<PaddedPort> ports = Padder(function, samples, sizes).run();
  const auto sizes_end = function.body.begin() + std::ssize(sizes);
  const auto inputs_end =
      std::stable_partition(sizes_end, function.body.end(), [](const auto& op) { return op->is(kInput); });
  std::rotate(function.body.begin(), sizes_end, inputs_end);
  return ports;
}

}  // namespace gradplan::passes
