#include "runtime/cuda/tuning/verdicts.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>

#include "support/cache_folder.h"
#include "support/parse_number.h"

namespace gradplan::runtime::cuda {
namespace {

constexpr std::string_view kLastField = "end";

std::optional<std::filesystem::path> path_of(uint64_t key) {
  const std::optional<std::filesystem::path> folder = cache_folder();
  return folder ? std::optional(*folder / "tuning" / fmt::format("{:016x}", key)) : std::nullopt;
}

}  // namespace

bool Verdict::accepts(std::string_view name) const {
  return name == way || std::ranges::any_of(attempts, [&](const Attempt& each) {
           return each.way == name && each.fault.empty();
         });
}

std::string Verdict::text() const {
  std::string line = way;
  for (Attempt attempt : attempts) {
    std::ranges::replace_if(attempt.fault, [](char each) { return each == '\t' || each == '\n'; }, ' ');
    line += fmt::format("\t{}\t{}\t{}", attempt.way, attempt.fault, attempt.microseconds);
  }
  return fmt::format("{}\t{}", line, kLastField);
}

std::optional<Verdict> Verdict::parse(const std::string& text) {
  std::vector<std::string> fields;
  std::istringstream stream(text);
  for (std::string field; std::getline(stream, field, '\t');) fields.push_back(field);
  if (fields.size() % 3 != 2 || fields.back() != kLastField) return std::nullopt;
  Verdict verdict{fields[0]};
  for (size_t i = 1; i + 1 < fields.size(); i += 3)
    verdict.attempts.push_back({fields[i], fields[i + 1], parse_number<double>(fields[i + 2]).value_or(0)});
  return verdict;
}

std::optional<Verdict> find_verdict(uint64_t key) {
  const std::optional<std::filesystem::path> path = path_of(key);
  std::string line;
  return path && std::getline(std::ifstream(*path), line) ? Verdict::parse(line) : std::nullopt;
}

void store_verdict(uint64_t key, const Verdict& verdict, bool replaces) {
  const std::optional<std::filesystem::path> path = path_of(key);
  if (!path) return;
  std::error_code failure;
  std::filesystem::create_directories(path->parent_path(), failure);
  const std::string draft = fmt::format("{}.{:x}", path->string(), std::random_device()());
  if (std::ofstream(draft) << verdict.text() << '\n' << std::flush) {
    std::filesystem::create_hard_link(draft, *path, failure);
    if (failure && (replaces || !find_verdict(key))) std::filesystem::rename(draft, *path, failure);
  }
  std::filesystem::remove(draft, failure);
}

}  // namespace gradplan::runtime::cuda
