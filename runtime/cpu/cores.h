#pragma once

#include <optional>
#include <string>

/// In the library gp_cores, which the compiler links too.
namespace gradplan {

/// How many threads this process can run at once: the cores that it may use, within its cgroups' CPU quota.
int available_cores();

/// The tightest CPU quota, in cores, of the cgroups (version 1 or 2) that `membership` lists and of their
/// ancestors. `membership` is a file like /proc/self/cgroup, and `root` is where cgroups are mounted.
std::optional<double> cgroup_cpu_quota(const std::string& membership, const std::string& root);

}  // namespace gradplan
