// Zip: each member's header and bytes, a directory of the members, and a last record that points to the
// directory. A number too large for its field reads as all ones there, and is in a zip64 record.

#include "runtime/io/zip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "support/error.h"

namespace gradplan::io {
namespace {

constexpr std::string_view kMemberMark = "PK\3\4";
constexpr std::string_view kDirectoryMark = "PK\1\2";
constexpr std::string_view kEndMark = "PK\5\6";
constexpr std::string_view kEnd64Mark = "PK\6\6";
constexpr std::string_view kLocatorMark = "PK\6\7";
constexpr size_t kEndBytes = 22;
constexpr size_t kLocatorBytes = 20;
constexpr size_t kMaxCommentBytes = 0xffff;
constexpr uint64_t kZip64Field = 1;
constexpr uint64_t kInZip64 = 0xffffffff;
constexpr uint64_t kStored = 0;
constexpr uint64_t kDeflated = 8;
/// Deflate can do no better.
constexpr uint64_t kMaxRatio = 1032;
/// zlib counts bytes in 32 bits.
constexpr size_t kMaxChunk = size_t{1} << 30;

/// Reads fields one after another.
class Cursor {
 public:
  Cursor(std::string_view path, std::string_view bytes, uint64_t start = 0) : path_(path), rest_(bytes) {
    take(start);
  }

  bool is_done() const { return rest_.empty(); }
  void require(bool holds) const { user_check(holds, "'{}' is a damaged zip archive", path_); }
  void expect(std::string_view mark) { require(take(mark.size()) == mark); }

  std::string_view take(uint64_t count) {
    require(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);  // NOLINT(bugprone-suspicious-stringview-data-usage)
    return value;
  }

 private:
  std::string_view path_;
  std::string_view rest_;
};

std::string_view find_directory(const std::string& path, std::string_view text) {
  const size_t tail = text.size() - std::min(text.size(), kEndBytes + kMaxCommentBytes);
  const size_t found = text.size() < kEndBytes
                           ? std::string_view::npos
                           : text.substr(tail).rfind(kEndMark, text.size() - tail - kEndBytes);
  user_check(found != std::string_view::npos, "'{}' is truncated: its zip directory is missing", path);
  const size_t end = tail + found;

  Cursor record(path, text, end + 12);
  size_t width = 4;
  if (end >= kLocatorBytes && text.substr(end - kLocatorBytes).starts_with(kLocatorMark)) {
    record = Cursor(path, text, Cursor(path, text, end - kLocatorBytes + 8).number(8));
    record.expect(kEnd64Mark);
    record.take(36);  // Its size, versions, disks and counts.
    width = 8;
  }
  const uint64_t bytes = record.number(width);
  return Cursor(path, text, record.number(width)).take(bytes);
}

/// `numbers` are in the order in which the zip64 field has those that it replaces.
void widen(const std::string& path, std::string_view fields, std::initializer_list<uint64_t*> numbers) {
  for (Cursor cursor(path, fields); !cursor.is_done();) {
    const uint64_t kind = cursor.number(2);
    Cursor field(path, cursor.take(cursor.number(2)));
    for (uint64_t* number : numbers) {
      if (kind == kZip64Field && *number == kInZip64) *number = field.number(8);
    }
  }
}

ZipMember read_member(const std::string& path, const SharedBytes& contents, Cursor& directory) {
  ZipMember member;
  directory.expect(kDirectoryMark);
  directory.take(4);  // Versions.
  member.is_encrypted = (directory.number(2) & 1) != 0;
  member.method = directory.number(2);
  directory.take(4);  // Its time.
  member.checksum = directory.number(4);
  uint64_t packed_bytes = directory.number(4);
  member.size = directory.number(4);
  const uint64_t name_bytes = directory.number(2);
  const uint64_t field_bytes = directory.number(2);
  const uint64_t comment_bytes = directory.number(2);
  directory.take(8);  // Its disk and attributes.
  uint64_t offset = directory.number(4);
  member.name = directory.take(name_bytes);
  widen(path, directory.take(field_bytes), {&member.size, &packed_bytes, &offset});
  directory.take(comment_bytes);

  Cursor header(path, contents.text(), offset);
  header.expect(kMemberMark);
  header.take(22);  // What the directory has said.
  const uint64_t own_name_bytes = header.number(2);
  const uint64_t own_field_bytes = header.number(2);
  header.require(header.take(own_name_bytes) == member.name);
  header.take(own_field_bytes);
  member.packed = contents.part(header.take(packed_bytes).begin() - contents.text().begin(), packed_bytes);
  return member;
}

SharedBytes inflated(const ZipMember& member, const std::string& origin) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, inflateEnd);
  std::vector<std::byte> result(member.size);
  stream.next_in = reinterpret_cast<const Bytef*>(member.packed.view.data());
  stream.next_out = reinterpret_cast<Bytef*>(result.data());
  int status = Z_OK;
  while (status == Z_OK) {
    stream.avail_in = std::min(member.packed.view.size() - stream.total_in, kMaxChunk);
    stream.avail_out = std::min(result.size() - stream.total_out, kMaxChunk);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  user_check(status == Z_STREAM_END && stream.total_out == result.size(), "{} is damaged: it does not unpack",
             origin);
  member.packed.evict();
  return SharedBytes::from(std::move(result));
}

}  // namespace

std::vector<ZipMember> list_zip(const std::string& path, const SharedBytes& contents) {
  std::vector<ZipMember> members;
  size_t packed_bytes = 0;
  for (Cursor directory(path, find_directory(path, contents.text())); !directory.is_done();) {
    packed_bytes += members.emplace_back(read_member(path, contents, directory)).packed.view.size();
    // Members that overlap would let a small file ask for any amount of work.
    directory.require(packed_bytes <= contents.view.size());
  }
  return members;
}

SharedBytes unpack(const ZipMember& member, const std::string& origin, size_t& room) {
  user_check(!member.is_encrypted, "{} is encrypted", origin);
  user_check(member.method == kStored || member.method == kDeflated,
             "{} is packed by zip's method {}; use numpy.savez or numpy.savez_compressed", origin,
             member.method);
  SharedBytes bytes = member.packed;
  if (member.method == kDeflated) {
    user_check(member.size / kMaxRatio <= bytes.view.size(), "{} is damaged: it does not unpack", origin);
    user_check(member.size <= room, "{} is too large to unpack in memory; use numpy.savez, and it is mapped",
               origin);
    room -= member.size;
    bytes = inflated(member, origin);
  }
  uint64_t checksum = 0;
  bytes.stream([&](size_t, std::span<const std::byte> chunk) {
    checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
  });
  user_check(checksum == member.checksum, "{} is damaged: its checksum is wrong", origin);
  return bytes;
}

}  // namespace gradplan::io
