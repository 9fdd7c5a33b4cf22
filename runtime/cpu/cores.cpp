#include "runtime/cpu/cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <thread>

namespace gradplan {
namespace {

/// "No limit" is written as "max" or -1, and neither reads as a positive number.
std::optional<double> quota_in(const std::string& folder) {
  double quota = 0;
  double period = 0;
  if (std::ifstream version_2(folder + "/cpu.max"); version_2) {
    version_2 >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const std::string& membership, const std::string& root) {
  std::optional<double> tightest;
  std::ifstream lines(membership);
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = controllers.empty() ? root : root + "/cpu";
    // A container sees its own cgroup at the mount, so the walk goes all the way up.
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      const std::optional<double> quota = quota_in(mount + path);
      if (quota && (!tightest || quota < tightest)) tightest = quota;
    }
  }
  return tightest;
}

int available_cores() {
  cpu_set_t allowed;
  double cores = std::thread::hardware_concurrency();
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  if (const auto quota = cgroup_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup")) {
    cores = std::min(cores, std::round(*quota));
  }
  return std::max(1, static_cast<int>(cores));
}

}  // namespace gradplan
