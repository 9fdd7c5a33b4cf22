#include "codegen/kernel/overwrite_operands.h"

#include <algorithm>
#include <map>

#include "codegen/kernel/tiling.h"

namespace gradplan::codegen {
namespace {

class Overwriter {
 public:
  explicit Overwriter(Program& program) : program_(program), lives_(program.buffers.size()) {
    std::vector<int64_t> open_loops{kNone};
    for (int64_t index = 0; index < std::ssize(program.kernels); ++index) {
      const Kernel& kernel = program.kernels[index];
      if (kernel.mark() && kernel.mark()->opens) open_loops.push_back(index);
      if (kernel.mark() && !kernel.mark()->opens) open_loops.pop_back();
      is_in_loop_.push_back(open_loops.size() > 1);
      for (const plan::Argument& argument : arguments(program, kernel)) {
        Life& life = lives_[argument.buffer];
        if (life.first == kNone) life = {index, index, open_loops.back()};
        life.last = index;
        life.crosses_loops |= life.loop != open_loops.back();
        life.is_in_collective |= kernel.collective().has_value();
      }
    }
  }

  void run() {
    std::vector<std::pair<Stage*, BufferId>> values;
    for (Kernel& kernel : program_.kernels) {
      for (Stage& stage : kernel.stages) {
        for (const Access& access : accesses(stage)) values.emplace_back(&stage, access.buffer);
      }
    }
    overwrite();
    for (const auto& [stage, value] : values) {
      if (!latest_generations_.contains(renamed(value))) continue;
      const int64_t generation = generations_[value];
      Range& range =
          stage->generations.try_emplace(renamed(value), Range{generation, generation}).first->second;
      range = {std::min(range.low, generation), std::max(range.high, generation)};
    }
  }

 private:
  void overwrite() {
    for (int64_t index = 0; index < std::ssize(program_.kernels); ++index) {
      Kernel& kernel = program_.kernels[index];
      rename(kernel);
      // A loop within the kernel would read its operands again.
      if (kernel.stages[0].is<LoopMark>()) continue;
      for (size_t stage = kernel.looped_stages; stage < kernel.stages.size(); ++stage) {
        for (size_t store = 0; store < kernel.stages[stage].stores.size(); ++store)
          try_store(index, kernel.stages[stage], store);
      }
    }
  }

  /// The first and the last kernel that touch a buffer.
  struct Life {
    int64_t first = kNone;
    int64_t last = kNone;
    int64_t loop = kNone;  ///< The innermost one around its first kernel.
    bool crosses_loops = false;
    bool is_in_collective = false;
  };

  bool is_temporary(BufferId id) const {
    const Buffer& buffer = program_.buffers[id];
    return buffer.space == plan::Space::arena && !buffer.is_scratch && !buffer.is_carried &&
           !lives_[id].is_in_collective;
  }

  void try_store(int64_t index, const Stage& stage, size_t position) {
    Kernel& kernel = program_.kernels[index];
    const Store& store = stage.stores[position];
    const BufferId result = store.buffer;
    // A library would write it before the stage has read the operand.
    if (kernel.library && kernel.library->arguments[2].buffer == result) return;
    // A result that a loop builds up over its trips is not new here.
    const bool covers = stage.points() == program_.buffers[result].type.elements();
    if (stage.is<Scatter, Sort>() || store.combine != nullptr || !covers || !is_temporary(result) ||
        lives_[result].first != index)
      return;
    for (const Access& access : accesses(stage)) {
      const BufferId operand = access.buffer;
      if (access.writes || !is_temporary(operand) || lives_[operand].last != index ||
          lives_[operand].first == index || (lives_[operand].crosses_loops && is_in_loop_[index]) ||
          program_.buffers[operand].type != program_.buffers[result].type ||
          program_.buffers[operand].strides != program_.buffers[result].strides ||
          !is_done_with(kernel, stage, store, operand) ||
          (!kernel.tilings.empty() && uses(kernel, operand) > 1))
        continue;
      renamed_[result] = operand;
      generations_[result] = ++latest_generations_[operand];
      lives_[operand].last = lives_[result].last;
      lives_[operand].crosses_loops |= lives_[result].crosses_loops;
      rename(kernel);
      return;
    }
  }

  /// Another tiling may put two of them in one stage.
  static int64_t uses(const Kernel& kernel, BufferId buffer) {
    int64_t count = 0;
    for (const Stage& stage : kernel.stages)
      count += std::ranges::count(accesses(stage), buffer, &Access::buffer);
    return count;
  }

  /// Whether each element of `operand` has had its last read, by any tile, when `store` reaches its position.
  static bool is_done_with(const Kernel& kernel, const Stage& writer, const Store& store, BufferId operand) {
    for (const Stage& stage : kernel.stages) {
      for (const Access& access : accesses(stage)) {
        if (access.buffer != operand) continue;
        if (access.writes || &stage > &writer || (&stage == &writer && *access.indices != store.indices))
          return false;
        for (int64_t axis = 0; &stage < &writer && axis < std::ssize(kernel.grid); ++axis) {
          const auto digit = leading_digit(store.indices, writer.axis_on(axis));
          if (!digit || digit != leading_digit(*access.indices, stage.axis_on(axis))) return false;
        }
      }
    }
    return true;
  }

  BufferId renamed(BufferId buffer) const {
    const auto found = renamed_.find(buffer);
    return found != renamed_.end() ? found->second : buffer;
  }

  void rename(Kernel& kernel) {
    for (Stage& stage : kernel.stages) {
      if (std::ranges::none_of(accesses(stage),
                               [&](const Access& access) { return renamed_.contains(access.buffer); }))
        continue;
      Substitution substitution(program_.pool);
      substitution.on_load = [&](const Expr* load) {
        return program_.load(renamed(load->number), load->indices, load->guard());
      };
      stage.substitute(substitution);
      for (Store& store : stage.stores) store.buffer = renamed(store.buffer);
    }
    for (std::vector<Kernel>* others : {&kernel.finish, &kernel.tilings}) {
      for (Kernel& other : *others) rename(other);
    }
    if (!kernel.library) return;
    for (plan::Argument& argument : kernel.library->arguments) argument.buffer = renamed(argument.buffer);
  }

  Program& program_;
  std::vector<Life> lives_;
  std::vector<bool> is_in_loop_;  ///< For each kernel.
  std::map<BufferId, BufferId> renamed_;
  std::map<BufferId, int64_t> generations_;
  std::map<BufferId, int64_t> latest_generations_;
};

}  // namespace

void overwrite_operands(Program& program) { Overwriter(program).run(); }

}  // namespace gradplan::codegen
