#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.h"
#include "simulator/interpreter/launch.h"
#include "simulator/interpreter/module.h"

namespace gradplan::simulator {

/// A simulated GPU that has loaded one PTX module. Throws a Fault if the PTX is invalid.
struct SparseDevice {
  explicit SparseDevice(std::string_view ptx);
  explicit SparseDevice(const plan::Plan& plan);

  DeviceMemory memory;
  Module module;
};

/// One launch, of which only chosen blocks run. Its arguments have the sizes that the kernel's
/// `// gradplan.arguments` comment gives, but cost host memory only where they are touched. Readable ones
/// start as zeros.
///
///     SparseDevice device(plan);
///     SparseLaunch launch(device, plan, plan.entries[0].variants[0].launches[0]);
///     launch.set(0, 3'000'000'000, 1.5F);
///     launch.run({launch.blocks() - 1});
///     EXPECT_EQ(launch.get<float>(1, 3'000'000'000), 3.0F);
class SparseLaunch {
 public:
  /// Arguments that name one buffer share their memory.
  SparseLaunch(SparseDevice& device, const plan::Plan& plan, const plan::Launch& launch);
  /// `shape` needs no parameters.
  SparseLaunch(SparseDevice& device, const std::string& kernel, Launch shape);
  SparseLaunch(const SparseLaunch&) = delete;
  SparseLaunch& operator=(const SparseLaunch&) = delete;
  ~SparseLaunch();

  const Kernel& kernel() const { return kernel_; }
  uint64_t blocks() const { return ptx::volume(launch_.grid); }

  /// `element` counts in `T`s. Both throw a Fault if it is outside the argument.
  template <class T>
  void set(size_t argument, uint64_t element, T value) {
    const Place place = locate(argument, element, sizeof(T));
    place.region->store(place.offset, value);
  }

  /// What no block wrote in a write-only argument has all bits set: NaN, or -1.
  template <class T>
  T get(size_t argument, uint64_t element) {
    const Place place = locate(argument, element, sizeof(T));
    T value;
    place.region->read(place.offset, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  /// See run_blocks(). Each call counts as a launch of its own.
  std::vector<uint64_t> run(const std::vector<uint64_t>& blocks,
                            uint64_t instruction_limit = kNoInstructionLimit, Observer* observer = nullptr);

 private:
  SparseLaunch(SparseDevice& device, const std::string& kernel, Launch shape,
               std::span<const plan::Argument> arguments);

  Place locate(size_t argument, uint64_t element, uint64_t bytes);

  DeviceMemory& memory_;
  const Kernel& kernel_;
  Launch launch_;
  std::vector<uint64_t> addresses_;
};

}  // namespace gradplan::simulator
