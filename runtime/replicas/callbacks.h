#pragma once

#include <memory>

#include "runtime/c/gradplan.h"
#include "runtime/replicas/communicator.h"

namespace gradplan::runtime {

/// A communicator that calls a table of callbacks, from a C program or from Python. Throws UserError for a
/// bad table.
std::shared_ptr<Communicator> make_communicator(const gp_replicas& table);

}  // namespace gradplan::runtime
