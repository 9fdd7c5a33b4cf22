#include "runtime/replicas/fingerprint.h"

#include "plan/launches.h"
#include "support/hash.h"

namespace gradplan::runtime {
namespace {

class Hasher {
 public:
  explicit Hasher(uint64_t start) : hash_(start) {}

  template <class... Parts>
  void add(const Parts&... parts) {
    (add_one(parts), ...);
  }

  uint64_t hash() const { return hash_; }

 private:
  void add_one(const TensorType& type) { add(type.dtype, type.shape); }

  template <class T>
  void add_one(const T& part) {
    if constexpr (std::is_scalar_v<T>) {
      hash_ = hash_bytes(std::as_bytes(std::span(&part, 1)), hash_);
    } else {
      hash_ = hash_bytes(std::as_bytes(std::span(part)), hash_ + part.size());
    }
  }

  uint64_t hash_;
};

uint64_t state_fingerprint(const plan::Plan& plan) {
  Hasher hasher(plan.replicas);
  for (const plan::StateSlot& slot : plan.state)
    hasher.add(slot.variable.name, slot.variable.type, slot.variable.whole_shape, slot.strides);
  return hasher.hash();
}

uint64_t exchange_fingerprint(const plan::Plan& plan, const plan::Variant& variant) {
  Hasher hasher(state_fingerprint(plan));
  for (const plan::Check& check : variant.checks) hasher.add(check.subject, check.shape, check.limit);
  const std::vector<long double> runs = plan::runs_of_launches(variant);
  for (int64_t index = 0; index < std::ssize(runs); ++index) {
    const plan::Launch& launch = variant.launches[index];
    if (launch.collective() == nullptr) continue;
    const auto& [kind, combiner, dtype, count, root] = *launch.collective();
    hasher.add(kind, combiner, dtype, count, root, static_cast<double>(runs[index]));
    for (const plan::Argument& argument : launch.arguments) {
      const plan::Buffer& buffer = variant.buffers[argument.buffer];
      if (argument.access != plan::Access::write) hasher.add(buffer.type, buffer.origin.line);
    }
  }
  return hasher.hash();
}

}  // namespace

uint64_t plan_fingerprint(const plan::Plan& plan) {
  Hasher hasher(0);
  hasher.add(plan.arch, plan.code, plan.constants);
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      hasher.add(entry.name, exchange_fingerprint(plan, variant));
      for (const plan::Loop& loop : variant.loops) hasher.add(loop.first, loop.end, loop.trips);
      for (const plan::Launch& launch : variant.launches) {
        hasher.add(launch.action.index(), plan::kernel_of(launch).value_or(0));
        for (const plan::Argument& argument : launch.arguments) hasher.add(argument.buffer, argument.end);
      }
    }
  }
  return hasher.hash();
}

}  // namespace gradplan::runtime
