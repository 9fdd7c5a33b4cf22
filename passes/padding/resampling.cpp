#include "passes/padding/resampling.h"

#include <algorithm>
#include <ranges>

#include "ir/ops.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using Row = std::vector<std::pair<int64_t, double>>;

class Table {
 public:
  explicit Table(const Op& op)
      : attributes_(op.attributes),
        columns_(op.operands[0].shape()[op.attributes.integer("axis")]),
        rows_(std::ssize(op.attributes.ints("starts")) - 1) {}

  int64_t rows() const { return rows_; }

  Row row(int64_t index, int64_t origin = 0) const {
    const Ints& starts = attributes_.ints("starts");
    Row entries;
    for (int64_t entry = starts[index]; entry < starts[index + 1]; ++entry)
      entries.emplace_back(attributes_.ints("indices")[entry] - origin, attributes_.reals("weights")[entry]);
    return entries;
  }

  /// The last is 1, and its indices count from the end too.
  Row row_from_end(int64_t count) const { return row(rows_ - count, columns_); }

  bool is_flip() const {
    const auto mirrors = [&](int64_t i) { return row(i) == Row{{columns_ - 1 - i, 1.0}}; };
    return rows_ == columns_ && std::ranges::all_of(std::views::iota(int64_t{0}, rows_), mirrors);
  }

 private:
  const Attributes& attributes_;
  int64_t columns_;
  int64_t rows_;
};

/// How many of the last rows are not those of a longer table.
int64_t count_last_rows(const std::vector<Table>& tables) {
  const Table& longest = *std::ranges::max_element(tables, {}, &Table::rows);
  int64_t count = 0;
  for (const Table& table : tables) {
    int64_t shared = 0;
    while (shared < table.rows() && table.row(shared) == longest.row(shared)) ++shared;
    count = std::max(count, table.rows() - shared);
  }
  return count;
}

}  // namespace

Value resample_padded(const Op& old, Value x, const Samples& samples, Padding& padding) {
  const int64_t axis = old.attributes.integer("axis");
  const Series columns = samples.length(old.operands[0], axis);
  const auto before_end = [&](const Series& length, Value distances) {
    return padding.number(length, distances.type()) - distances;
  };
  std::vector<Table> tables;
  for (const Op* peer : samples.peers(old)) tables.emplace_back(*peer);
  if (!is_fixed(columns) && std::ranges::all_of(tables, &Table::is_flip))
    return take(x, axis, before_end(columns, padding.positions(columns[0]) + 1.0));

  // The last rows become a table of their own, with both axes reversed.
  const int64_t count = count_last_rows(tables);
  ResampleTable last{.starts = {0}};
  for (int64_t distance = 1; distance <= count; ++distance) {
    for (const Table& table : tables) {
      if (distance > std::min(table.rows(), tables[0].rows()) ||
          table.row_from_end(distance) != tables[0].row_from_end(distance))
        refuse_padding(old, "its weights change with them");
    }
    for (const auto& [index, weight] : tables[0].row_from_end(distance)) {
      last.indices.push_back(-1 - index);
      last.weights.push_back(weight);
    }
    last.starts.push_back(std::ssize(last.indices));
  }
  const Value body = x.builder().add_like(old, {x})[0];
  if (count == 0) return body;
  const int64_t reach = last.indices.empty() ? 1 : std::ranges::max(last.indices) + 1;
  const Value ending =
      resample(take(x, axis, before_end(columns, padding.positions(reach) + 1.0)), axis, last);
  const Value places =
      before_end(samples.length(old.result(), axis), padding.positions(tables[0].rows()) + 1.0);
  const Value is_last = broadcast(lt(places, static_cast<double>(count)), body.shape(), {axis});
  return select(is_last, take(ending, axis, places), body);
}

}  // namespace gradplan::passes
