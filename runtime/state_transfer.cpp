#include "runtime/state_transfer.h"

#include <algorithm>
#include <cstring>

namespace gradplan::runtime {
namespace {

constexpr int64_t kPieceBytes = int64_t{1} << 20;

/// Calls `visit` with each piece's first element, and room for its bytes.
template <class Visit>
void for_each_piece(const TensorType& type, const Visit& visit) {
  const int64_t total = type.bytes();
  std::vector<std::byte> room(std::min(total, kPieceBytes));
  for (int64_t done = 0; done < total; done += kPieceBytes)
    visit(done / byte_size(type.dtype), std::span(room).first(std::min(kPieceBytes, total - done)));
}

/// A slot with any strides, where this process can reach it, walked in row-major order.
class StridedWalk {
 public:
  StridedWalk(Executor& executor, size_t index, const plan::StateSlot& slot)
      : executor_(executor),
        index_(index),
        shape_(slot.variable.type.shape),
        strides_(slot.strides),
        width_(byte_size(slot.variable.type.dtype)),
        position_(shape_.size()),
        start_(executor.host_address(index)) {
    if (start_ != nullptr) return;
    // A write reads first too: in bound state, the gaps between the elements may be someone else's.
    staged_.resize(spanned_bytes(slot.variable.type, slot.strides));
    executor.read_state(index, 0, staged_);
    start_ = staged_.data();
  }

  void read(std::span<std::byte> bytes) {
    for (size_t done = 0; done < bytes.size(); done += width_) std::memcpy(&bytes[done], next(), width_);
  }

  void write(std::span<const std::byte> bytes) {
    for (size_t done = 0; done < bytes.size(); done += width_) std::memcpy(next(), &bytes[done], width_);
  }

  void finish_writing() {
    if (!staged_.empty()) executor_.write_state(index_, 0, staged_);
  }

 private:
  std::byte* next() {
    std::byte* const element = start_ + offset_ * width_;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      offset_ += strides_[axis];
      if (++position_[axis] < shape_[axis]) break;
      offset_ -= shape_[axis] * strides_[axis];
      position_[axis] = 0;
    }
    return element;
  }

  Executor& executor_;
  size_t index_;
  const Shape& shape_;
  Strides strides_;
  int64_t width_;
  std::vector<int64_t> position_;
  int64_t offset_ = 0;  ///< Of that position, in elements.
  std::byte* start_;
  std::vector<std::byte> staged_;
};

}  // namespace

void read_slot(Executor& executor, size_t index, const plan::StateSlot& slot, const ByteSink& sink) {
  const TensorType& type = slot.variable.type;
  std::optional<StridedWalk> walk;
  if (!is_row_major(type.shape, slot.strides)) walk.emplace(executor, index, slot);
  for_each_piece(type, [&](int64_t first, std::span<std::byte> piece) {
    if (walk) {
      walk->read(piece);
    } else {
      executor.read_state(index, first * byte_size(type.dtype), piece);
    }
    sink(piece);
  });
}

void write_slot(Executor& executor, size_t index, const plan::StateSlot& slot,
                const io::ElementSource& source) {
  const TensorType& type = slot.variable.type;
  std::optional<StridedWalk> walk;
  if (!is_row_major(type.shape, slot.strides)) walk.emplace(executor, index, slot);
  for_each_piece(type, [&](int64_t first, std::span<std::byte> piece) {
    source(first, piece);
    if (walk) {
      walk->write(piece);
    } else {
      executor.write_state(index, first * byte_size(type.dtype), piece);
    }
  });
  if (walk) walk->finish_writing();
}

}  // namespace gradplan::runtime
