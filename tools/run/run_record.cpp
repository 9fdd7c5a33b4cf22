#include "tools/run/run_record.h"

#include <algorithm>
#include <array>
#include <limits>

#include "support/parse_number.h"

namespace gradplan::run {
namespace {

constexpr uint64_t kFormatVersion = 2;
constexpr const char* kVersionKey = "gradplan_state_format";
constexpr std::array<std::string_view, 8> kKeys{kVersionKey, "step",       "epoch",      "seed",
                                                "data.row",  "data.entry", "data.order", "data.fingerprint"};
constexpr std::string_view kHyperparameterPrefix = "hyperparameter.";
constexpr std::string_view kSettingPrefix = "hyperparameter_set.";
/// Small enough that a resumed run can go on counting without overflow.
constexpr uint64_t kMaxCount = uint64_t{1} << 62;

bool is_ours(std::string_view key) {
  return std::ranges::count(kKeys, key) > 0 || key.starts_with(kHyperparameterPrefix) ||
         key.starts_with(kSettingPrefix);
}

std::map<std::string, std::string> under(std::string_view prefix, const io::Metadata& metadata) {
  std::map<std::string, std::string> found;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(prefix)) found[key.substr(prefix.size())] = value;
  }
  return found;
}

}  // namespace

RunRecord take_record(io::TensorFile& file) {
  RunRecord record;
  if (!file.metadata.contains(kVersionKey)) return record;
  const auto text = [&](const std::string& key) {
    user_check(file.metadata.contains(key), "'{}' is damaged: its metadata has no '{}'", file.path, key);
    return file.metadata.at(key);
  };
  const auto number = [&](const std::string& key, uint64_t highest = kMaxCount) {
    const auto value = parse_number<uint64_t>(text(key));
    user_check(value && *value <= highest, "'{}' is damaged: its '{}' is '{}'", file.path, key, text(key));
    return *value;
  };
  const uint64_t version = number(kVersionKey);
  user_check(
      version <= kFormatVersion,
      "'{}' has state format version {}, and this gradplan reads up to version {}: use a newer gradplan",
      file.path, version, kFormatVersion);
  record.position.step = number("step");
  record.position.epoch = number("epoch");
  record.position.row = number("data.row");
  record.seed = number("seed", std::numeric_limits<uint64_t>::max());
  record.data = {text("data.entry"), text("data.fingerprint"), text("data.order")};
  record.hyperparameters = under(kHyperparameterPrefix, file.metadata);
  // Version 1 does not say which were set, so any may have been.
  record.settings = version == 1 ? record.hyperparameters : under(kSettingPrefix, file.metadata);
  std::erase_if(file.metadata, [](const auto& item) { return is_ours(item.first); });
  return record;
}

io::Metadata metadata_for(const RunRecord& record, const io::Metadata& others) {
  io::Metadata metadata{
      {kVersionKey, std::to_string(kFormatVersion)},     {"step", std::to_string(record.position.step)},
      {"epoch", std::to_string(record.position.epoch)},  {"seed", std::to_string(record.seed)},
      {"data.row", std::to_string(record.position.row)}, {"data.entry", record.data.entry},
      {"data.fingerprint", record.data.fingerprint},     {"data.order", record.data.order}};
  for (const auto& [name, value] : record.hyperparameters)
    metadata[std::string(kHyperparameterPrefix) + name] = value;
  for (const auto& [name, value] : record.settings) metadata[std::string(kSettingPrefix) + name] = value;
  for (const auto& [key, value] : others) {
    std::string free = key;
    while (is_ours(free) || (free != key && others.contains(free))) free.insert(0, "original.");
    metadata[free] = value;
  }
  return metadata;
}

}  // namespace gradplan::run
