#include "runtime/io/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "runtime/io/formats.h"
#include "support/error.h"

namespace gradplan::io {
namespace {

namespace fs = std::filesystem;

std::set<std::string> list_folder(const std::string& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.')) names.insert(name);  // macOS leaves a hidden twin beside each file.
  }
  user_check(!error, "cannot read '{}': {}", folder, error.message());
  return names;
}

fs::path weights_in(const std::string& folder) {
  const std::set<std::string> names = list_folder(folder);
  // The names that transformers looks for, in its order.
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (names.contains(usual)) return fs::path(folder) / usual;
  }
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const auto& name) { return name.ends_with(ending); });
    user_check(found.size() <= 1, "the folder '{}' holds several sets of weights, so name one: {}", folder,
               fmt::join(found, ", "));
    if (!found.empty()) return fs::path(folder) / found[0];
  }
  const bool has_pickle = std::ranges::any_of(names, [](const std::string& name) {
    return name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth");
  });
  user_error(
      "the folder '{}' holds no safetensors file{}", folder,
      has_pickle ? "; load its weights in PyTorch, and write them with safetensors.torch.save_model" : "");
}

TensorFile parse_weights(const std::string& path, const SharedBytes& contents) {
  user_check(is_safetensors(contents.text()) || is_gzip(contents.text()),
             "'{}' is not a safetensors file or an index of shards{}", path, advice_for(contents.text()));
  TensorFile file = parse_tensor_file(path, contents);
  user_check(file.raw.size() == file.names().size(), "'{}' is not a safetensors file, as a state must be",
             path);
  return file;
}

Checkpoint join_shards(const std::string& path, const ShardIndex& index) {
  Checkpoint whole{{path}};
  for (const auto& [name, listed] : index) {
    const std::string& shard_path = whole.shards.emplace_back(fs::path(path).parent_path() / name);
    TensorFile shard = parse_weights(shard_path, map_file(shard_path));
    for (const std::string& tensor : listed)
      user_check(shard.raw.contains(tensor), "'{}' lacks '{}', which '{}' puts there", shard_path, tensor,
                 path);
    whole.raw.merge(shard.raw);
    if (!shard.raw.empty()) user_error("'{}' is in two shards of '{}'", shard.raw.begin()->first, path);
    whole.tensors.merge(shard.tensors);
    whole.unreadable.merge(shard.unreadable);
    whole.metadata.merge(shard.metadata);
  }
  return whole;
}

}  // namespace

Checkpoint read_checkpoint(const std::string& path) {
  std::error_code ignored;
  const std::string file = fs::is_directory(path, ignored) ? weights_in(path).string() : path;
  const SharedBytes contents = map_file(file);
  if (is_shard_index(contents.text())) return join_shards(file, parse_shard_index(file, contents));
  return {parse_weights(file, contents)};
}

}  // namespace gradplan::io
