#include "runtime/cuda/tuning/verdicts.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "support/cache_folder.h"

namespace gradplan::runtime::cuda {
namespace {

std::optional<std::filesystem::path> path_of(uint64_t key) {
  const std::optional<std::filesystem::path> folder = cache_folder();
  return folder ? std::optional(*folder / "tuning" / fmt::format("{:016x}.json", key)) : std::nullopt;
}

}  // namespace

bool Verdict::accepts(std::string_view name) const {
  return name == way || std::ranges::any_of(attempts, [&](const Attempt& each) {
           return each.way == name && each.fault.empty();
         });
}

void to_json(nlohmann::json& json, const Verdict& verdict) {
  json = {{"way", verdict.way}, {"attempts", nlohmann::json::array()}};
  for (const auto& [way, fault, microseconds] : verdict.attempts)
    json["attempts"].push_back({{"way", way}, {"fault", fault}, {"us", microseconds}});
}

void from_json(const nlohmann::json& json, Verdict& verdict) {
  verdict.way = json.at("way");
  for (const nlohmann::json& attempt : json.at("attempts"))
    verdict.attempts.push_back({attempt.at("way"), attempt.at("fault"), attempt.at("us")});
}

std::optional<Verdict> find_verdict(uint64_t key) {
  const std::optional<std::filesystem::path> path = path_of(key);
  if (!path) return std::nullopt;
  try {
    return nlohmann::json::parse(std::ifstream(*path)).get<Verdict>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void store_verdict(uint64_t key, const Verdict& verdict, bool replaces) {
  const std::optional<std::filesystem::path> path = path_of(key);
  if (!path) return;
  std::error_code failure;
  std::filesystem::create_directories(path->parent_path(), failure);
  const std::string draft = fmt::format("{}.{:x}", path->string(), std::random_device()());
  if (std::ofstream(draft) << nlohmann::json(verdict).dump(-1, ' ', false,
                                                           nlohmann::json::error_handler_t::replace)
                           << std::flush) {
    std::filesystem::create_hard_link(draft, *path, failure);
    if (failure && (replaces || !find_verdict(key))) std::filesystem::rename(draft, *path, failure);
  }
  std::filesystem::remove(draft, failure);
}

}  // namespace gradplan::runtime::cuda
