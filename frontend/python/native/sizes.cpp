#include "frontend/python/native/sizes.h"

#include <nlohmann/json.hpp>

namespace gradplan::python {

using Json = nlohmann::json;

std::map<std::string, driver::RangedModule::Sizes> parse_sizes(std::string_view json) {
  std::map<std::string, driver::RangedModule::Sizes> sizes;
  for (const auto& [entry, list] : Json::parse(json).get<std::map<std::string, Json>>()) {
    for (const Json& size : list) {
      const passes::VaryingSize varying{size.at("name"), size.at("series").get<passes::Series>(),
                                        size.at("after")};
      sizes[entry].emplace_back(varying, size.at("least"));
    }
  }
  return sizes;
}

std::string fit_series(std::string_view json) {
  const Json request = Json::parse(json);
  passes::Fitter fitter(request.at("is_guess").get<bool>());
  Json formulas = Json::array();
  for (const auto& [is_size, series] :
       request.at("series").get<std::vector<std::pair<bool, passes::Series>>>()) {
    const std::optional<Formula> formula = is_size ? std::nullopt : fitter.fit(series);
    if (!formula) fitter.add_size(series);
    formulas.push_back(formula ? Json(formula->text()) : Json());
  }
  return Json{{"formulas", formulas}, {"doubt", fitter.doubt()}}.dump();
}

}  // namespace gradplan::python
