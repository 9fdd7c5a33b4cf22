#pragma once

#include <cudnn_graph.h>

#include <cstring>
#include <map>
#include <memory>
#include <optional>

#include "simulator/cudnn/convolution.h"
#include "simulator/driver/driver.h"

namespace gradplan::simulator {

/// Any of the backend's descriptors. It keeps copies of those that it is given.
struct Descriptor {
  struct Attribute {
    cudnnBackendAttributeType_t type{};
    int64_t count = 0;
    std::vector<std::byte> bytes;
    std::vector<std::shared_ptr<const Descriptor>> children;
  };

  cudnnBackendDescriptorType_t type{};
  bool is_final = false;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes;
  std::optional<Convolution> convolution;  ///< From an operation on.
  const Context* context = nullptr;        ///< From an operation graph on.
  int64_t engine = -1;                     ///< From an engine on.

  const Attribute& required(cudnnBackendAttributeName_t name) const {
    const auto found = attributes.find(name);
    require(found != attributes.end(), "attribute {} is not set", static_cast<int>(name));
    return found->second;
  }

  template <class T>
  std::vector<T> values(cudnnBackendAttributeName_t name) const {
    const std::vector<std::byte>& bytes = required(name).bytes;
    std::vector<T> found(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(found.data()), bytes.data(), bytes.size());
    return found;
  }

  template <class T>
  T value(cudnnBackendAttributeName_t name) const {
    require(required(name).count == 1, "attribute {} takes one element", static_cast<int>(name));
    return values<T>(name).at(0);
  }

  const Descriptor& child(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t wanted) const;

  template <class T>
  void set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t own_type,
           const std::vector<T>& items) {
    const auto bytes = std::as_bytes(std::span(items));
    attributes[name] = {own_type, std::ssize(items), {bytes.begin(), bytes.end()}};
  }
  void set_children(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& items);
};

/// The process's cuDNN state. Use it only inside a call of the API.
struct Dnn {
  struct Handle {
    const Context* context = nullptr;
    CUstream stream = nullptr;
  };

  static Dnn& instance();

  Handles<cudnnHandle_t, Handle> handles{"cuDNN handle"};
  Handles<cudnnBackendDescriptor_t, Descriptor> descriptors{"cuDNN descriptor"};
};

/// The type of an attribute that a program may set in such a descriptor. Throws a Misuse for any other.
cudnnBackendAttributeType_t type_of_attribute(cudnnBackendDescriptorType_t descriptor,
                                              cudnnBackendAttributeName_t name);

/// Checks the attributes, and adds those that follow from them.
void finalize(Descriptor& descriptor);

}  // namespace gradplan::simulator
