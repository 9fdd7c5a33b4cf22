#pragma once

#include <vector>

#include "ir/ir.h"

/// Facts about all of a function's values or ops, in arrays by id. They are several times faster than a
/// ValueMap, but take time to make in proportion to the whole function, and remove_dead_ops() outdates them.
/// An op shares its id with its first result, so one table serves either values or ops.
namespace gradplan::ir {

/// A T for each value or op that the function has when the table is made.
template <class T>
class IdTable {
 public:
  explicit IdTable(const Function& function, const T& initial = {}) : entries_(function.ids, initial) {}

  T& operator[](Value value) { return entries_[value->id]; }
  const T& operator[](Value value) const { return entries_[value->id]; }
  T& operator[](const Op& op) { return entries_[op.id]; }
  const T& operator[](const Op& op) const { return entries_[op.id]; }

 private:
  std::vector<T> entries_;
};

/// Some of a function's values or ops, which may include those built later.
class IdSet {
 public:
  /// Whether it is new.
  bool insert(Value value) { return insert_id(value->id); }
  bool insert(const Op& op) { return insert_id(op.id); }
  bool contains(Value value) const { return contains_id(value->id); }
  bool contains(const Op& op) const { return contains_id(op.id); }
  size_t size() const { return size_; }

 private:
  bool contains_id(uint32_t id) const { return id < members_.size() && members_[id]; }

  bool insert_id(uint32_t id) {
    if (contains_id(id)) return false;
    if (id >= members_.size()) members_.resize(2 * size_t{id} + 1);
    members_[id] = true;
    ++size_;
    return true;
  }

  std::vector<bool> members_;
  size_t size_ = 0;
};

}  // namespace gradplan::ir
