#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <new>

namespace gradplan::simulator {

/// Zero-filled storage that costs real memory only where it is written.
template <class T>
class SparseArray {
 public:
  explicit SparseArray(size_t count) : bytes_(std::max<size_t>(count, 1) * sizeof(T)) {
    void* pages =
        mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    elements_ = static_cast<T*>(pages);
  }
  SparseArray(const SparseArray&) = delete;
  SparseArray& operator=(const SparseArray&) = delete;
  ~SparseArray() { munmap(elements_, bytes_); }

  T& operator[](size_t index) { return elements_[index]; }
  const T& operator[](size_t index) const { return elements_[index]; }

 private:
  size_t bytes_;
  T* elements_ = nullptr;
};

}  // namespace gradplan::simulator
