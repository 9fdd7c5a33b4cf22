#pragma once

#include <cstring>

#include "frontend/python/matching/object.h"

namespace gradplan::matching {

/// A path's objects lie all over the heap, and each run of a plan drives them out of the cache. So a step
/// keeps the addresses that its last call touched at each depth, and the next call asks for those a little
/// ahead. They are never read through, so stale ones do no harm.
class Trail {
 public:
  /// `memory` is a bytearray.
  Trail(PyObject* memory, Py_ssize_t depth) : memory_(Object::shared(memory)), depth_(depth) {
    if (PyByteArray_Size(memory) < (depth + kAhead + 1) * kStepBytes) return;
    Step ahead;
    std::memcpy(&ahead, PyByteArray_AsString(memory) + (depth + kAhead) * kStepBytes, sizeof ahead);
    for (size_t line = 0; line < kNodeLines; ++line) prefetch(ahead[0] + line * kLineBytes);
    for (const uintptr_t address : ahead) prefetch(address);
  }

  /// The first must be the node.
  void note(const PyObject* object) {
    if (count_ < step_.size()) step_.at(count_++) = reinterpret_cast<uintptr_t>(object);
  }

  /// With the tuples within it.
  void note_tuples(PyObject* object) {
    if (!PyTuple_CheckExact(object)) return;
    note(object);
    for (Py_ssize_t i = 0; count_ < step_.size() && i < PyTuple_Size(object); ++i)
      note_tuples(PyTuple_GetItem(object, i));
  }

  void keep() {
    const Py_ssize_t end = (depth_ + 1) * kStepBytes;
    if (PyByteArray_Size(memory_) < end) checked(PyByteArray_Resize(memory_, end));
    std::memcpy(PyByteArray_AsString(memory_) + end - kStepBytes, &step_, sizeof step_);
  }

 private:
  using Step = std::array<uintptr_t, 16>;
  static constexpr Py_ssize_t kStepBytes = sizeof(Step);
  static constexpr Py_ssize_t kAhead = 2;
  static constexpr size_t kLineBytes = 64;
  static constexpr size_t kNodeLines = 7;

  static void prefetch(uintptr_t address) {
    if (address == 0) return;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
    __builtin_prefetch(reinterpret_cast<const void*>(address + kLineBytes / 2), 1);
  }

  Object memory_;
  Py_ssize_t depth_;
  Step step_{};
  size_t count_ = 0;
};

}  // namespace gradplan::matching
