#include "codegen/code_cache.h"

#include <llvm/ADT/SmallString.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/CachePruning.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>

#include <tuple>

namespace gradplan::codegen {
namespace {

namespace fs = llvm::sys::fs;

constexpr uint64_t kMaxBytes = 256 << 20;
constexpr uint64_t kMaxEntries = 50'000;
constexpr size_t kDigestBytes = 20;

std::string digest_of(std::string_view first, std::string_view second) {
  llvm::BLAKE3 hash;
  hash.update(first);
  hash.update(second);
  return llvm::toHex(hash.final<kDigestBytes>(), /*LowerCase=*/true);
}

}  // namespace

CodeCache::CodeCache(std::filesystem::path directory, std::string compiler)
    : directory_(std::move(directory)), compiler_(std::move(compiler)) {}

// LLVM's eviction goes by this prefix.
std::filesystem::path CodeCache::path_of(std::string_view key) const {
  return directory_ / ("llvmcache-" + digest_of(compiler_, key));
}

// An entry is a digest of its key and its code, and then the code. So it needs no fsync: a crash leaves it
// whole or visibly damaged.
std::optional<std::string> CodeCache::find(std::string_view key) const {
  const auto file = llvm::MemoryBuffer::getFile(path_of(key).string(), /*IsText=*/false,
                                                /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (!file) return std::nullopt;
  const llvm::StringRef code = (*file)->getBuffer().substr(2 * kDigestBytes);
  if (!(*file)->getBuffer().starts_with(digest_of(key, code))) return std::nullopt;
  return code.str();
}

void CodeCache::store(std::string_view key, std::string_view code) const {
  const std::string path = path_of(key).string();
  int descriptor = -1;
  llvm::SmallString<0> temporary;
  // Entries hold machine code, so nobody else may write here.
  if (fs::create_directories(directory_.string(), /*IgnoreExisting=*/true, fs::owner_all) ||
      fs::createUniqueFile(path + "-%%%%%%%%", descriptor, temporary, fs::OF_None,
                           fs::owner_read | fs::owner_write))
    return;
  llvm::raw_fd_ostream stream(descriptor, /*shouldClose=*/true);
  stream << digest_of(key, code) << code;
  stream.close();
  if (stream.has_error() || fs::rename(temporary, path)) std::ignore = fs::remove(temporary);
  stream.clear_error();
}

void CodeCache::evict() const {
  llvm::CachePruningPolicy policy;
  policy.Expiration = {};
  policy.MaxSizePercentageOfAvailableSpace = 0;
  policy.MaxSizeBytes = kMaxBytes;
  policy.MaxSizeFiles = kMaxEntries;
  llvm::pruneCache(directory_.string(), policy);
}

}  // namespace gradplan::codegen
