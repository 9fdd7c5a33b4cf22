#pragma once

#include <string>
#include <string_view>

#include "driver/ranges.h"

/// What the package and the compiler tell each other of sizes that change, in JSON.
namespace gradplan::python {

/// By an entry's name, a list of objects with "least" and the fields of passes::VaryingSize.
std::map<std::string, driver::RangedModule::Sizes> parse_sizes(std::string_view json);

/// Takes {"is_guess", "series": [[is a size, [numbers]]...]}, and gives {"formulas", "doubt"}. A series that
/// fits no formula has null for one, and is the next size.
std::string fit_series(std::string_view json);

}  // namespace gradplan::python
