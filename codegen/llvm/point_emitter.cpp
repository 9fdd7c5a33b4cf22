#include "codegen/llvm/point_emitter.h"

#include <llvm/IR/IRBuilder.h>

#include <algorithm>

#include "codegen/kernel/loops.h"
#include "codegen/llvm/scalar_ops.h"
#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::codegen {
namespace {

using Kind = Expr::Kind;
using llvm::Value;

constexpr int64_t kStreamedBytes = 64;

/// Whether 32-bit lanes can hold the index and its parts. Sums that wrap on the way still end up right.
bool is_narrow(const Index& index) {
  const auto fits = [](Range range) { return range.low > INT32_MIN / 2 && range.high < INT32_MAX / 2; };
  return fits(index.range()) &&
         std::ranges::all_of(index.terms, [&](const Index::Term& term) { return fits(term.atom->range); });
}

Value* number_like(Value* like, int64_t number) {
  const unsigned bits = like->getType()->getScalarSizeInBits();
  return llvm::ConstantInt::get(like->getType(), llvm::APInt(64, number, true).trunc(bits));
}

/// Whether a guarded load may point more than a page outside its buffer. A masked load of memory that is not
/// mapped takes hundreds of cycles, even with every lane off.
bool strays_far(Program& program, const Expr* load) {
  const int64_t page = 4096 / byte_size(load->dtype);
  const Range range = program.address(load).range();
  return range.low < -page ||
         range.high > program.buffers[load->number].bytes() / byte_size(load->dtype) + page;
}

llvm::Align alignment_of(DType dtype) { return llvm::Align(byte_size(dtype)); }

}  // namespace

PointEmitter::PointEmitter(TileContext& context, const Stage& stage, Point point, Lanes lanes)
    : context_(context), stage_(stage), point_(std::move(point)), lanes_(lanes) {}

std::vector<Value*> PointEmitter::run() {
  std::vector<Value*> terms;
  for (const Store& each : stage_.stores) {
    Value* computed = value(each.value);
    if (each.combine != nullptr) terms.push_back(computed);
  }
  for (const Store& each : stage_.stores) {
    if (each.combine == nullptr) store(each, value(each.value));
  }
  return terms;
}

Value* PointEmitter::widen(Value* value) {
  return lanes_of(value) == lanes_.lanes ? value : context_.builder.CreateVectorSplat(lanes_.lanes, value);
}

Value* PointEmitter::narrow_value(const Expr* expr) {
  if (const auto found = values_.find(expr); found != values_.end()) return found->second;
  Value* computed = compute(expr);
  return values_[expr] = computed;
}

Value* PointEmitter::compute(const Expr* expr) {
  llvm::IRBuilderBase& builder = context_.builder;
  if (expr->kind == Kind::constant) return emit_constant(builder.getContext(), expr->dtype, expr->value);
  if (expr->kind == Kind::load) return load(expr);
  if (expr->kind == Kind::index || expr->kind == Kind::in_range) {
    Value* index = all_lanes(expr->indices[0]);
    const DType dtype = index->getType()->getScalarSizeInBits() == 32 ? DType::i32 : DType::i64;
    if (expr->kind == Kind::index) return emit_convert(builder, index, dtype, expr->dtype);
    return builder.CreateICmpULT(
        index, number_like(index, std::min(expr->number, expr->indices[0].range().high + 1)));
  }
  std::vector<Value*> operands;
  operands.reserve(expr->operands.size());
  for (const Expr* operand : expr->operands) operands.push_back(narrow_value(operand));
  if (std::ranges::any_of(operands, [](Value* operand) { return lanes_of(operand) > 1; })) {
    for (Value*& operand : operands) operand = widen(operand);
  }
  const DType from = expr->operands.back()->dtype;
  if (expr->op == &ir::kConvert) return emit_convert(builder, operands[0], from, expr->dtype);
  return emit_elementwise(builder, *expr->op, from, operands);
}

Value* PointEmitter::load(const Expr* load) {
  llvm::IRBuilderBase& builder = context_.builder;
  Value* guard = load->guard() != nullptr ? narrow_value(load->guard()) : nullptr;
  Value* loaded = nullptr;
  Value* mask = guard != nullptr && lanes_of(guard) > 1 ? guard : nullptr;
  if (guard == nullptr || (mask != nullptr && !strays_far(context_.program, load))) {
    loaded = load_at(load, mask);
  } else {
    const int64_t lanes = mask == nullptr && stride(context_.program.address(load)) == 0 ? 1 : lanes_.lanes;
    const Variable result(
        builder, llvm::Constant::getNullValue(memory_type(builder.getContext(), load->dtype, lanes)));
    // Values made inside the branch are not available after it.
    const auto known = values_;
    emit_if(builder, mask != nullptr ? builder.CreateOrReduce(mask) : guard,
            [&] { result.set(load_at(load, mask)); });
    values_ = known;
    loaded = result.get();
  }
  return load->dtype == DType::boolean ? builder.CreateIsNotNull(loaded) : loaded;
}

Value* PointEmitter::load_at(const Expr* load, Value* mask) {
  llvm::IRBuilderBase& builder = context_.builder;
  const std::optional<int64_t> step = stride(context_.program.address(load));
  const llvm::Align alignment = alignment_of(load->dtype);
  if (mask == nullptr && (step == 0 || step == 1)) {
    llvm::Type* type = memory_type(builder.getContext(), load->dtype, step == 0 ? 1 : lanes_.lanes);
    return builder.CreateAlignedLoad(type, pointer(load->number, load->indices), alignment);
  }
  llvm::Type* type = memory_type(builder.getContext(), load->dtype, lanes_.lanes);
  Value* zeros = llvm::Constant::getNullValue(type);
  if (step == 1)
    return builder.CreateMaskedLoad(type, pointer(load->number, load->indices), alignment, mask, zeros);
  return builder.CreateMaskedGather(type, lane_pointers(load->number, load->indices), alignment, mask, zeros);
}

void PointEmitter::store(const Store& store, Value* value) {
  llvm::IRBuilderBase& builder = context_.builder;
  const DType dtype = context_.program.buffers[store.buffer].type.dtype;
  if (dtype == DType::boolean)
    value = builder.CreateZExt(value, memory_type(builder.getContext(), dtype, lanes_.lanes));
  if (lanes_.lanes == 1 || stride(context_.program.address(store.buffer, store.indices)) == 1) {
    const bool streams = store.is_streamed && lanes_.lanes * byte_size(dtype) % kStreamedBytes == 0;
    llvm::StoreInst* write =
        builder.CreateAlignedStore(value, pointer(store.buffer, store.indices),
                                   streams ? llvm::Align(kStreamedBytes) : alignment_of(dtype));
    if (streams) {
      write->setMetadata(
          llvm::LLVMContext::MD_nontemporal,
          llvm::MDNode::get(builder.getContext(), llvm::ConstantAsMetadata::get(builder.getInt32(1))));
    }
  } else {
    builder.CreateMaskedScatter(value, lane_pointers(store.buffer, store.indices), alignment_of(dtype));
  }
}

Value* PointEmitter::pointer(BufferId buffer, const Indices& indices) {
  llvm::IRBuilderBase& builder = context_.builder;
  llvm::Type* element = memory_type(builder.getContext(), context_.program.buffers[buffer].type.dtype);
  const Index address = context_.program.address(buffer, indices);
  Value* moved = context_.pointers.at(buffer);
  const Sum sum = terms_of(address);
  if (context_.counters.empty()) {
    // The constant comes last, so that neighbouring accesses share all else.
    const bool wraps = context_.narrows_indices && is_narrow(address) && is_narrow(sum.constant);
    Value* fixed = sum_of(sum.terms, wraps);
    moved = builder.CreateGEP(element, moved, sum_of({{fixed, 1}, {sum_of(sum.steps, wraps), 1}}, wraps));
  } else {
    // One step for each loop, so that each step can leave the loops within it.
    std::map<int64_t, Terms> by_depth;
    for (const Terms& terms : {sum.terms, sum.steps}) {
      for (const auto& term : terms) by_depth[depth_of(term.first)].push_back(term);
    }
    for (const auto& [depth, terms] : by_depth)
      moved = builder.CreateGEP(element, moved, sum_of(terms, false));
  }
  return sum.constant != 0 ? builder.CreateGEP(element, moved, builder.getInt64(sum.constant)) : moved;
}

int64_t PointEmitter::depth_of(Value* value) const {
  if (llvm::isa<llvm::Constant>(value) || ir::contains(context_.origins, value)) return 0;
  const auto counter = std::ranges::find(context_.counters, value);
  if (counter != context_.counters.end()) return counter - context_.counters.begin() + 1;
  const auto* arithmetic = llvm::dyn_cast<llvm::BinaryOperator>(value);
  if (arithmetic == nullptr) return std::ssize(context_.counters) + 1;
  return std::max(depth_of(arithmetic->getOperand(0)), depth_of(arithmetic->getOperand(1)));
}

Value* PointEmitter::lane_pointers(BufferId buffer, const Indices& indices) {
  llvm::IRBuilderBase& builder = context_.builder;
  llvm::Type* element = memory_type(builder.getContext(), context_.program.buffers[buffer].type.dtype);
  return builder.CreateGEP(element, context_.pointers.at(buffer),
                           widen(all_lanes(context_.program.address(buffer, indices))));
}

std::optional<int64_t> PointEmitter::stride(const Index& index) const {
  if (lanes_.lanes == 1) return 0;
  return lane_stride(context_.kernel, stage_, index, lanes_.axis, lanes_.width);
}

PointEmitter::Sum PointEmitter::terms_of(const Index& index) {
  // Origins come first and the constant last, so that the slow-changing part of the sum can leave the loops
  // and the constant can go into the instruction.
  ir::Ints origin_factors(context_.origins.size());
  Sum sum{.constant = index.constant};
  auto& [terms, steps, constant] = sum;
  for (const auto& [atom, coefficient] : index.terms) {
    if (atom->kind == Kind::origin) {
      origin_factors[atom->number] += coefficient;
    } else if (atom->kind == Kind::axis) {
      const Position& position = point_[atom->number];
      if (const int64_t grid_axis = stage_.axes[atom->number].grid_axis; grid_axis != kNone)
        origin_factors[grid_axis] += coefficient;
      if (position.counter != nullptr) terms.emplace_back(position.counter, coefficient);
      if (position.step != nullptr) steps.emplace_back(position.step, coefficient);
      constant += position.offset * coefficient;
    } else if (atom->kind == Kind::bounded) {
      terms.emplace_back(narrow_value(atom->operands[0]), coefficient);
    } else {
      terms.emplace_back(atom_value(atom, this->index(atom->indices[0])), coefficient);
    }
  }
  std::ranges::stable_sort(terms, std::greater<>(), [](const auto& term) { return std::abs(term.second); });
  for (size_t i = origin_factors.size(); i-- > 0;) {
    if (origin_factors[i] != 0) terms.emplace(terms.begin(), context_.origins[i], origin_factors[i]);
  }
  return sum;
}

Value* PointEmitter::sum_of(const Terms& terms, bool wraps) {
  llvm::IRBuilderBase& builder = context_.builder;
  Value* zero = builder.getIntN(wraps ? 32 : 64, 0);
  Value* sum = zero;
  for (const auto& [factor, coefficient] : terms) {
    Value* term = builder.CreateSExtOrTrunc(factor, zero->getType());
    if (coefficient != 1) term = builder.CreateMul(term, number_like(zero, coefficient), "", false, !wraps);
    sum = sum == zero ? term : term == zero ? sum : builder.CreateAdd(sum, term, "", false, !wraps);
  }
  return sum;
}

Value* PointEmitter::index(const Index& index) {
  const Sum sum = terms_of(index);
  const bool wraps = context_.narrows_indices && is_narrow(index);
  Value* fixed = sum_of(sum.terms, wraps);
  return sum_of({{fixed, 1}, {sum_of(sum.steps, wraps), 1}, {number_like(fixed, sum.constant), 1}}, wraps);
}

Value* PointEmitter::all_lanes(const Index& index) {
  if (stride(index) == 0) return this->index(index);
  llvm::IRBuilderBase& builder = context_.builder;
  llvm::Type* type =
      register_type(builder.getContext(), is_narrow(index) ? DType::i32 : DType::i64, lanes_.lanes);
  const auto cast = [&](Value* value) { return builder.CreateSExtOrTrunc(widen(value), type); };

  Index regular = index;
  std::vector<Value*> irregular;
  for (const auto& [atom, coefficient] : index.terms) {
    if (stride(Index::of(atom))) continue;
    regular = regular - Index::of(atom) * coefficient;
    Value* own = cast(atom->kind == Kind::bounded ? narrow_value(atom->operands[0])
                                                  : atom_value(atom, all_lanes(atom->indices[0])));
    irregular.push_back(builder.CreateMul(own, number_like(own, coefficient)));
  }
  Value* sum = widen(builder.CreateTrunc(this->index(regular), type->getScalarType()));
  sum = builder.CreateAdd(
      sum, builder.CreateMul(builder.CreateStepVector(type), number_like(sum, *stride(regular))));
  for (Value* term : irregular) sum = builder.CreateAdd(sum, term);
  return sum;
}

Value* PointEmitter::atom_value(const Expr* atom, Value* operand) {
  llvm::IRBuilderBase& builder = context_.builder;
  const int64_t divisor = atom->number;
  if (divisor > INT32_MAX / 2)
    operand = builder.CreateSExt(operand, operand->getType()->getWithNewBitWidth(64));
  // Shifting a negative operand up by whole divisors makes the unsigned division round down.
  const int64_t shift = std::max<int64_t>(0, -floor_div(atom->indices[0].range().low, divisor));
  Value* shifted = builder.CreateAdd(operand, number_like(operand, shift * divisor));
  if (atom->kind == Kind::remainder) return builder.CreateURem(shifted, number_like(operand, divisor));
  return builder.CreateSub(builder.CreateUDiv(shifted, number_like(operand, divisor)),
                           number_like(operand, shift));
}

}  // namespace gradplan::codegen
