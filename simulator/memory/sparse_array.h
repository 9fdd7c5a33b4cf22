#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace gradplan::simulator {

/// Zero-filled storage that costs real memory only where it is written.
template <class T>
class SparseArray {
 public:
  explicit SparseArray(size_t count) : bytes_(std::max<size_t>(count, 1) * sizeof(T)) {
    void* memory = is_mapped() ? mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                               : std::calloc(bytes_, 1);
    if (memory == nullptr || memory == MAP_FAILED) throw std::bad_alloc();
    elements_ = static_cast<T*>(memory);
  }
  SparseArray(const SparseArray&) = delete;
  SparseArray& operator=(const SparseArray&) = delete;
  ~SparseArray() {
    if (is_mapped()) {
      munmap(elements_, bytes_);
    } else {
      std::free(elements_);
    }
  }

  T& operator[](size_t index) { return elements_[index]; }
  const T& operator[](size_t index) const { return elements_[index]; }

 private:
  /// Every launch makes several small arrays, for which system calls and page faults would cost the most.
  bool is_mapped() const { return bytes_ > size_t{120} * 1024; }

  size_t bytes_;
  T* elements_ = nullptr;
};

}  // namespace gradplan::simulator
