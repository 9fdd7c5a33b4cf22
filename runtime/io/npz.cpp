// .npz: a zip archive with a .npy file for each array.

#include "runtime/io/formats.h"
#include "runtime/io/zip.h"
#include "support/error.h"

namespace gradplan::io {

bool is_npz(std::string_view contents) {
  return contents.starts_with("PK\3\4") || contents.starts_with("PK\5\6");
}

TensorFile parse_npz(const std::string& path, const SharedBytes& contents, size_t max_bytes) {
  constexpr std::string_view kSuffix = ".npy";
  TensorFile file{path};
  for (const ZipMember& member : list_zip(path, contents)) {
    if (!member.name.ends_with(kSuffix)) continue;
    const std::string name = member.name.substr(0, member.name.size() - kSuffix.size());
    const std::string origin = fmt::format("array '{}' of '{}'", name, path);
    user_check(!file.tensors.contains(name) && !file.unreadable.contains(name), "{} is there twice", origin);
    // Beside the data there may be class names or pickled objects, which matter only if they are asked for.
    try {
      const SharedBytes bytes = unpack(member, origin, max_bytes);
      user_check(is_npy(bytes.text()), "{} is not in the .npy format", origin);
      file.tensors[name] = parse_npy(origin, bytes);
    } catch (const UserError& error) {
      file.unreadable[name] = error.what();
    }
  }
  user_check(!file.names().empty(),
             "'{}' is a zip archive with no NumPy array in it. If torch.save wrote it, use "
             "safetensors.torch.save_file instead",
             path);
  return file;
}

}  // namespace gradplan::io
