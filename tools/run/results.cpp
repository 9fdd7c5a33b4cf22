#include "tools/run/results.h"

#include <algorithm>
#include <utility>

#include "support/file.h"
#include "tools/run/progress.h"

namespace gradplan::run {

Results::Results(const plan::Entry& entry, const Batching& batching, bool whole_set, bool keep_tensors)
    : entry_(entry),
      batching_(batching),
      slots_(entry.variants[batching.variants.at(batching.batch)].outputs),
      outputs_(slots_.size()),
      is_whole_set_(whole_set) {
  for (size_t index = 0; index < slots_.size(); ++index) {
    const auto& [name, type, strides] = slots_[index];
    Output& output = outputs_[index];
    int64_t bytes = 0;
    for (const auto& [rows, variant] : batching.variants) {
      const plan::Slot& slot = entry.variants[variant].outputs[index];
      bytes = std::max(bytes, spanned_bytes(slot.type, slot.strides));
    }
    output.buffer = Pages(bytes);
    pointers_.push_back(output.buffer.data());

    const bool scalar = type.shape.empty();
    if (scalar && is_float(type.dtype) && (!loss_output_ || name == "loss")) loss_output_ = index;
    if (scalar || keep_tensors) output.rule = whole_set ? rule_for_set(index) : Rule::last;
    if (scalar && is_float(type.dtype) && batching.in_lockstep > 1) output.rule = Rule::average;
    if (output.rule != Rule::drop && output.rule != Rule::last)
      combined_.emplace_back(output.buffer.data(), bytes);
    if (output.rule == Rule::join) {
      TensorType whole = type;
      whole.shape[0] = type.shape[0] / batching.batch * batching.rows;
      output.joined = io::HostTensor::zeros(whole);
    } else if (output.rule == Rule::stack) {
      const int64_t batches = ceil_div(batching.rows, batching.batch);
      user_check(std::cmp_less_equal(type.bytes(), max_held_bytes() / batches),
                 "the output '{}' ({}) is not per example, and is too large to keep for each of {} batches",
                 name, to_string(type), batches);
      output.joined.type = type;
      output.joined.type.shape.insert(output.joined.type.shape.begin(), 0);
      note(fmt::format(
          "the output '{}' is not per example, so it gets a first axis with a row for each batch", name));
    }
  }
}

Results::Rule Results::rule_for_set(size_t output) const {
  const Shape& main = slots_[output].type.shape;
  // Integer scalars are counts, not means, so they are summed.
  if (main.empty()) return is_integer(slots_[output].type.dtype) ? Rule::sum : Rule::average;
  // An example may have several rows, as in [batch * tokens, ...].
  bool per_example = main[0] % batching_.batch == 0;
  bool fixed = true;
  for (const auto& [rows, variant] : batching_.variants) {
    const Shape& shape = entry_.variants[variant].outputs[output].type.shape;
    Shape scaled = main;
    if (per_example) scaled[0] = main[0] / batching_.batch * rows;
    per_example = per_example && shape == scaled;
    fixed = fixed && shape == main;
  }
  user_check(
      per_example || fixed,
      "the output '{}' ({}) cannot be joined over a data set, because the batch is not its first axis alone",
      slots_[output].name, to_string(slots_[output].type));
  return per_example ? Rule::join : Rule::stack;
}

io::HostTensor Results::latest(size_t output) const {
  const plan::Slot& slot = entry_.variants[latest_variant_].outputs[output];
  return io::HostTensor::from_strided(slot.type, outputs_[output].buffer.data(), slot.strides);
}

void Results::start_step() {
  if (is_whole_set_) return;
  examples_ = 0;
  for (Output& output : outputs_) output.weighted_sum = 0;
}

void Results::add(const Batch& batch) {
  latest_variant_ = batch.variant;
  examples_ += batch.rows;
  ++batches_;
  for (size_t index = 0; index < outputs_.size(); ++index) {
    Output& output = outputs_[index];
    if (output.rule == Rule::join) {
      const int64_t row_bytes = std::ssize(output.joined.data) / batching_.rows;
      std::ranges::copy(latest(index).data, output.joined.data.begin() + batch.first * row_bytes);
    } else if (output.rule == Rule::stack && examples_ <= batching_.rows) {
      std::ranges::copy(latest(index).data, std::back_inserter(output.joined.data));
      ++output.joined.type.shape[0];
    } else if (output.rule == Rule::average || output.rule == Rule::sum) {
      const double value = io::element_value(output.buffer.data(), io::encoding_of(slots_[index].type.dtype));
      output.weighted_sum += value * static_cast<double>(batch.rows);
      output.sum += value;
      output.least = std::min(output.least, value);
      output.greatest = std::max(output.greatest, value);
    }
  }
}

std::optional<double> Results::loss() const {
  if (!loss_output_) return std::nullopt;
  const Output& output = outputs_[*loss_output_];
  if (output.rule == Rule::average) return output.weighted_sum / static_cast<double>(examples_);
  return io::element_value(output.buffer.data(), io::encoding_of(slots_[*loss_output_].type.dtype));
}

/// A plan does not say whether a scalar is a mean, a sum or a maximum, so each of these is shown.
void Results::explain_scalar(size_t output) const {
  const Output& seen = outputs_[output];
  const bool is_sum = seen.rule == Rule::sum;
  note(fmt::format("'{}' is the {} of {} batches (their {} is {:.7g}, least {:.7g}, greatest {:.7g})",
                   slots_[output].name, is_sum ? "sum" : "mean", batches_, is_sum ? "mean" : "sum",
                   is_sum ? seen.sum / static_cast<double>(batches_) : seen.sum, seen.least, seen.greatest));
}

std::map<std::string, io::HostTensor> Results::take() {
  std::map<std::string, io::HostTensor> tensors;
  for (size_t index = 0; index < outputs_.size() && examples_ > 0; ++index) {
    Output& output = outputs_[index];
    const auto& [name, type, strides] = slots_[index];
    if (output.rule == Rule::last) {
      tensors[name] = latest(index);
    } else if (output.rule == Rule::join) {
      // `--steps` may have stopped short of the files' end.
      TensorType& joined = output.joined.type;
      joined.shape[0] = joined.shape[0] / batching_.rows * std::min(examples_, batching_.rows);
      output.joined.data.resize(joined.bytes());
      tensors[name] = std::move(output.joined);
    } else if (output.rule == Rule::stack) {
      tensors[name] = std::move(output.joined);
    } else if (output.rule == Rule::sum) {
      tensors[name] = io::HostTensor::from_values({DType::i64, {}}, {{output.sum}});
    } else if (output.rule == Rule::average) {
      const DType dtype = is_float(type.dtype) ? type.dtype : DType::f64;
      tensors[name] =
          io::HostTensor::from_values({dtype, {}}, {{output.weighted_sum / static_cast<double>(examples_)}});
    }
    if (is_whole_set_ && type.shape.empty() && batches_ > 1) explain_scalar(index);
  }
  return tensors;
}

std::string scalar_lines(const plan::Entry& entry, const std::map<std::string, io::HostTensor>& outputs) {
  std::string lines;
  for (const plan::Slot& slot : entry.variants[0].outputs) {
    const auto found = outputs.find(slot.name);
    if (found == outputs.end() || !found->second.type.shape.empty()) continue;
    const io::HostTensor& scalar = found->second;
    // The eighth digit of an f32 is rounding error, which would print an accuracy of 0.9123 as 0.91230005.
    lines += fmt::format("{}: {}\n", slot.name,
                         scalar.type.dtype == DType::f32
                             ? fmt::format("{:.7g}", scalar.value(0))
                             : io::element_text(scalar.data.data(), io::encoding_of(scalar.type.dtype)));
  }
  return lines;
}

}  // namespace gradplan::run
