#include "codegen/cpu/code_blob.h"

#include <llvm/Object/ELF.h>
#include <llvm/Support/Endian.h>

#include <algorithm>
#include <span>
#include <utility>

#include "support/error.h"
#include "support/tensor_type.h"

namespace gradplan::codegen::cpu {
namespace {

namespace elf = llvm::ELF;
using Object = llvm::object::ELF64LEFile;
using Section = Object::Elf_Shdr;
using Symbol = Object::Elf_Sym;

constexpr int64_t kCacheLineBytes = 64;

template <class T>
T checked(llvm::Expected<T> result) {
  if (!result) internal_error("cannot read the generated object: {}", llvm::toString(result.takeError()));
  return std::move(*result);
}

class Linker {
 public:
  explicit Linker(std::string_view object)
      : object_(checked(Object::create(object))), sections_(checked(object_.sections())) {}

  CodeBlob link() && {
    for (size_t index = 0; index < sections_.size(); ++index) place(index);
    for (const Section& section : sections_) {
      if (section.sh_type == elf::SHT_SYMTAB) read_symbols(section);
    }
    for (const Section& section : sections_) {
      if (section.sh_type == elf::SHT_RELA && starts_.contains(section.sh_info)) relocate(section);
    }
    return std::move(blob_);
  }

 private:
  void place(size_t index) {
    const Section& section = sections_[index];
    // Nothing unwinds through generated code.
    if (!(section.sh_flags & elf::SHF_ALLOC) || section.sh_type == elf::SHT_X86_64_UNWIND) return;
    internal_check(!(section.sh_flags & elf::SHF_WRITE), "generated code has writable data in section '{}'",
                   checked(object_.getSectionName(section)).str());
    const auto contents =
        std::as_bytes(std::span<const uint8_t>(checked(object_.getSectionContents(section))));
    const int64_t start =
        round_up(std::ssize(blob_.bytes), std::max<int64_t>(kCacheLineBytes, section.sh_addralign));
    starts_[index] = start;
    blob_.bytes.resize(start);
    blob_.bytes.insert(blob_.bytes.end(), contents.begin(), contents.end());
  }

  void read_symbols(const Section& table) {
    symbols_ = checked(object_.symbols(&table));
    const llvm::StringRef names = checked(object_.getStringTableForSymtab(table));
    for (const Symbol& symbol : symbols_.drop_front()) {  // ELF reserves the first entry.
      const std::string name = checked(symbol.getName(names)).str();
      internal_check(symbol.isDefined(), "generated code refers to the undefined symbol '{}'", name);
      if (symbol.getType() == elf::STT_FUNC) blob_.offsets[name] = offset_of(symbol);
    }
  }

  void relocate(const Section& table) {
    const auto relocations = checked(object_.relas(table));
    for (const Object::Elf_Rela& relocation : relocations) {
      const uint32_t type = relocation.getType(/*isMips64EL=*/false);
      // With every symbol defined here, a call through the PLT is a direct call.
      internal_check(type == elf::R_X86_64_PC32 || type == elf::R_X86_64_PLT32,
                     "generated code needs the unsupported relocation {}",
                     object_.getRelocationTypeName(type).str());
      const int64_t site = starts_.at(table.sh_info) + static_cast<int64_t>(relocation.r_offset);
      const int64_t target = offset_of(symbols_[relocation.getSymbol(/*isMips64EL=*/false)]);
      const int64_t distance = target + relocation.r_addend - site;
      internal_check(std::in_range<int32_t>(distance), "generated code spans more than 2 GiB");
      llvm::support::endian::write32le(&blob_.bytes[site], static_cast<uint32_t>(distance));
    }
  }

  int64_t offset_of(const Symbol& symbol) const {
    const auto start = starts_.find(symbol.st_shndx);
    internal_check(start != starts_.end(), "generated code refers to a section that is not loaded");
    return start->second + static_cast<int64_t>(symbol.st_value);
  }

  Object object_;
  llvm::ArrayRef<Section> sections_;
  llvm::ArrayRef<Symbol> symbols_;
  std::map<size_t, int64_t> starts_;  ///< The offset in the blob of each loaded section, by index.
  CodeBlob blob_;
};

}  // namespace

CodeBlob link_blob(std::string_view object) { return Linker(object).link(); }

}  // namespace gradplan::codegen::cpu
