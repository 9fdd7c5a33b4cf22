#include "simulator/fault.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace gradplan::simulator {
namespace {

const char* name_of(FaultKind kind) {
  switch (kind) {
    case FaultKind::invalid_ptx: return "invalid or unsupported PTX";
    case FaultKind::out_of_bounds: return "out of bounds";
    case FaultKind::forbidden_access: return "forbidden access";
    case FaultKind::misaligned: return "misaligned access";
    case FaultKind::uninitialised: return "uninitialised value";
    case FaultKind::race: return "race";
    case FaultKind::divergence: return "divergence";
    case FaultKind::trap: return "trap";
    case FaultKind::api_misuse: return "API misuse";
  }
  return "fault";
}

}  // namespace

Fault::Fault(FaultKind kind, const std::string& message)
    : std::runtime_error(fmt::format("{}: {}", name_of(kind), message)), kind_(kind) {}

void report_fault(const std::string& message) {
  const std::string line = fmt::format("simulator fault: {}\n", message);
  if (const char* log = std::getenv("GRADPLAN_SIMULATOR_FAULT_LOG"))
    std::ofstream(log, std::ios::app) << line;
  std::fputs(line.c_str(), stderr);
}

}  // namespace gradplan::simulator
