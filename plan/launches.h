#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "plan/plan.h"

/// Facts about the launches of a well-formed plan.
namespace gradplan::plan {

/// The generated kernel that the launch runs or falls back on, if it has one.
std::optional<int64_t> kernel_of(const Launch& launch);

/// The name of its kernel, or the kind of its collective or copy.
std::string_view name_of(const Plan& plan, const Launch& launch);

/// Counts each argument once for reading and once for writing, as if the launch's own reuse were all in
/// cache.
int64_t moved_bytes(const Launch& launch);

/// What a launch moves besides, if its library runs it and hands the result to a kernel.
int64_t passed_bytes(const Launch& launch);

/// "cublaslt" or "cudnn".
const char* library_name(const LibraryRoute& route);

/// The launch's argument that is the library's workspace, if it has one.
std::optional<int64_t> workspace_of(const LibraryRoute& route);

/// Whether the launch's argument only serves the library, and holds no operand or result.
bool is_scratch(const TunedCall& call, int64_t argument);

/// How often each launch runs in a step. Nested loops can exceed any integer.
std::vector<long double> runs_of_launches(const Variant& variant);

/// For each of Plan::state, whether a call writes it.
std::vector<bool> written_state(const Plan& plan, const Variant& variant);

/// Whether a call writes a parameter.
bool trains(const Plan& plan, const Entry& entry);

}  // namespace gradplan::plan
