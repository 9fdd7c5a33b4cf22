#pragma once

#include <bit>
#include <cstdint>
#include <map>

#include "simulator/driver/errors.h"

namespace gradplan::simulator {

/// A number that no handle of any kind has had.
uintptr_t new_handle_number();

/// The objects behind one kind of opaque handle. A stale, foreign or made-up handle is a Misuse.
template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char* noun) : noun_(noun) {}

  Handle add(Object object) {
    const auto handle = std::bit_cast<Handle>(new_handle_number());
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  Object& operator[](Handle handle) {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), CUDA_ERROR_INVALID_HANDLE,
            "the {} was destroyed, was never created, or belongs to another context", noun_);
    return found->second;
  }

  void remove(Handle handle) {
    (*this)[handle];
    objects_.erase(handle);
  }

  std::map<Handle, Object>& all() { return objects_; }

 private:
  const char* noun_;
  std::map<Handle, Object> objects_;
};

}  // namespace gradplan::simulator
