#include "plan/launches.h"

#include <algorithm>

#include "plan/collectives.h"
#include "support/overloaded.h"

namespace gradplan::plan {

std::optional<int64_t> kernel_of(const Launch& launch) {
  return std::visit(Overloaded{[](const KernelCall& call) { return std::optional(call.kernel); },
                               [](const TunedCall& call) { return std::optional(call.kernels[0].kernel); },
                               [](const Collective&) { return std::optional<int64_t>(); },
                               [](const Copy&) { return std::optional<int64_t>(); }},
                    launch.action);
}

std::string_view name_of(const Plan& plan, const Launch& launch) {
  const auto kernel_name = [&](const KernelCall& call) -> std::string_view {
    return plan.kernels[call.kernel].name;
  };
  return std::visit(
      Overloaded{
          kernel_name, [&](const TunedCall& call) { return kernel_name({call.kernels[0].kernel}); },
          [](const Collective& collective) { return to_string(collective.kind); },
          [](const Copy& copy) -> std::string_view { return copy.is_to_host ? "to_host" : "from_host"; }},
      launch.action);
}

std::vector<long double> runs_of_launches(const Variant& variant) {
  std::vector<long double> runs(variant.launches.size(), 1);
  for (const Loop& loop : variant.loops) {
    for (int64_t index = loop.first; index < loop.end; ++index) runs[index] *= loop.trips;
  }
  return runs;
}

const char* library_name(const LibraryRoute& route) {
  return std::holds_alternative<LibraryProduct>(route.operation) ? "cublaslt" : "cudnn";
}

std::optional<int64_t> workspace_of(const LibraryRoute& route) {
  const int64_t own = std::visit(Overloaded{[](const LibraryProduct& product) { return product.workspace; },
                                            [](const LibraryConvolution&) { return int64_t{3}; }},
                                 route.operation);
  return own >= 0 ? std::optional(route.arguments[own]) : std::nullopt;
}

bool is_scratch(const TunedCall& call, int64_t argument) {
  return std::ranges::count(call.kernels[0].arguments, argument) == 0 ||
         (call.library && workspace_of(*call.library) == argument);
}

int64_t moved_bytes(const Launch& launch) {
  const auto* call = std::get_if<TunedCall>(&launch.action);
  int64_t bytes = 0;
  for (int64_t i = 0; i < std::ssize(launch.arguments); ++i) {
    const Argument& argument = launch.arguments[i];
    if (call != nullptr && is_scratch(*call, i)) continue;
    bytes =
        std::min(bytes + (argument.end - argument.begin) * (argument.access == Access::read_write ? 2 : 1),
                 INT64_MAX / 2);
  }
  return bytes;
}

int64_t passed_bytes(const Launch& launch) {
  const auto* call = std::get_if<TunedCall>(&launch.action);
  if (call == nullptr || !call->library || !call->library->finish) return 0;
  const int64_t result = call->library->arguments[2];
  const Argument& argument = launch.arguments[result];
  return (argument.end - argument.begin) * (is_scratch(*call, result) ? 2 : 1);
}

std::vector<bool> written_state(const Plan& plan, const Variant& variant) {
  std::vector<bool> is_written(plan.state.size());
  for (const Launch& launch : variant.launches) {
    for (const Argument& argument : launch.arguments) {
      const Buffer& buffer = variant.buffers[argument.buffer];
      if (buffer.space == Space::state && argument.access != Access::read) is_written[buffer.slot] = true;
    }
  }
  return is_written;
}

bool trains(const Plan& plan, const Entry& entry) {
  const std::vector<bool> is_written = written_state(plan, entry.variants[0]);
  for (size_t slot = 0; slot < is_written.size(); ++slot) {
    if (is_written[slot] && plan.state[slot].variable.role == StateRole::parameter) return true;
  }
  return false;
}

}  // namespace gradplan::plan
