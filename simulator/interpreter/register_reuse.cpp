#include "simulator/interpreter/register_reuse.h"

#include <span>
#include <utility>

namespace gradplan::simulator {
namespace {

constexpr uint32_t kNever = ~0U;

struct Lifetime {
  uint32_t last = kNever;
  /// It is set before it is read, and no label lies between its uses. So no thread reads an older value.
  bool is_short = false;
};

template <class Visit>
void for_each_read(Instruction& instruction, Visit visit) {
  if (instruction.guard != kNoRegister) visit(instruction.guard);
  for (RegisterIndex& index : std::span(instruction.sources).first(instruction.source_count)) visit(index);
}

template <class Visit>
void for_each_write(Instruction& instruction, Visit visit) {
  for (RegisterIndex& index : std::span(instruction.results).first(instruction.result_count)) visit(index);
}

std::vector<Lifetime> find_lifetimes(Kernel& kernel) {
  std::vector<bool> is_label(kernel.instructions.size());
  for (const uint32_t pc : kernel.labels) is_label[pc] = true;

  std::vector<Lifetime> lifetimes(kernel.register_names.size());
  uint32_t last_label = 0;
  for (uint32_t pc = 0; pc < kernel.instructions.size(); ++pc) {
    if (is_label[pc]) last_label = pc;
    const auto use = [&](RegisterIndex index, bool sets) {
      Lifetime& lifetime = lifetimes[index];
      lifetime = {pc, lifetime.last == kNever ? sets : lifetime.is_short && lifetime.last >= last_label};
    };
    Instruction& instruction = kernel.instructions[pc];
    for_each_read(instruction, [&](RegisterIndex index) { use(index, false); });
    for_each_write(instruction, [&](RegisterIndex index) { use(index, instruction.guard == kNoRegister); });
  }
  return lifetimes;
}

}  // namespace

void reuse_registers(Kernel& kernel) {
  std::vector<Lifetime> lifetimes = find_lifetimes(kernel);
  std::vector<std::string> old_names =
      std::exchange(kernel.register_names, std::vector<std::string>(kReservedRegisters));
  std::vector<RegisterIndex> numbers(old_names.size(), kNoRegister);
  std::vector<RegisterIndex> spare;
  std::vector<RegisterIndex> ended;
  uint32_t pc = 0;

  const auto renumber = [&](RegisterIndex& index) {
    RegisterIndex& number = numbers[index];
    Lifetime& lifetime = lifetimes[index];
    if (number == kNoRegister && lifetime.is_short && !spare.empty()) {
      number = spare.back();
      spare.pop_back();
    } else if (number == kNoRegister) {
      number = static_cast<RegisterIndex>(kernel.register_names.size());
      kernel.register_names.push_back(std::move(old_names[index]));
    }
    if (lifetime.last == pc && std::exchange(lifetime.is_short, false)) ended.push_back(number);
    index = number;
  };

  for (Literal& literal : kernel.literals) renumber(literal.index);
  for (SpecialRegister& special : kernel.special_registers) renumber(special.index);
  for (; pc < kernel.instructions.size(); ++pc) {
    for_each_read(kernel.instructions[pc], renumber);
    for_each_write(kernel.instructions[pc], renumber);
    spare.insert(spare.end(), ended.begin(), ended.end());
    ended.clear();
  }
}

}  // namespace gradplan::simulator
