#pragma once

#include <functional>
#include <map>

#include "passes/padding/pad_axes.h"
#include "plan/plan.h"

namespace gradplan::driver {

struct SizeRange {
  std::string name;
  int64_t least = 1;
  int64_t most = 1;
};

/// A module, some of whose entries serve ranges of sizes.
class RangedModule {
 public:
  /// An entry's sizes, each with the least value that it takes.
  using Sizes = std::vector<std::pair<passes::VaryingSize, int64_t>>;

  /// The functions of an entry in `sizes` are its samples. See passes::pad_axes().
  RangedModule(ir::Module samples, const std::map<std::string, Sizes>& sizes,
               const passes::Settings& settings);

  /// `build` gives the module for one value of each size. An entry whose inputs they do not change stays
  /// exact.
  static RangedModule sampled(const std::function<ir::Module(const ir::Ints&)>& build,
                              const std::vector<SizeRange>& ranges, const passes::Settings& settings);

  /// Tells the plan that `module` was compiled to what its calls may pass.
  void declare_ranges(plan::Plan& plan) const;

  ir::Module module;

 private:
  std::map<std::string, std::pair<Sizes, std::vector<passes::PaddedPort>>> entries_;
};

}  // namespace gradplan::driver
