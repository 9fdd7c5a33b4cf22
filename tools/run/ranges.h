#pragma once

#include "tools/run/inputs.h"

namespace gradplan::run {

/// An entry that serves ranges of sizes, as if it had been compiled for just the sizes that these files need.
/// Its variants' `sizes` have their values. Files with more examples than a range allows are a data set, in
/// batches of the most. Any other entry comes back as it is. Throws UserError.
plan::Entry fit_to_files(const plan::Entry& entry, const Sources& sources, int64_t ranks);

/// Whether the input gives one of a variant's sizes.
bool is_size(const plan::Variant& variant, int64_t input);

}  // namespace gradplan::run
