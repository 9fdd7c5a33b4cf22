#include "ir/op_def.h"

#include <algorithm>
#include <array>

#include "ir/attention.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/host_memory.h"
#include "ir/mix.h"
#include "ir/non_finite.h"
#include "ir/ops/rules.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/special.h"
#include "support/suggest.h"

namespace gradplan::ir {
namespace {

// The limit keeps one letter for each axis of a `dot`, and the work per op bounded.
constexpr int64_t kMaxRank = 16;

bool has_kind(const Attribute& attribute, AttributeKind kind) {
  const auto actual = static_cast<AttributeKind>(attribute.index());
  if (kind == AttributeKind::number) return actual == AttributeKind::integer || actual == AttributeKind::real;
  if (kind == AttributeKind::numbers) return actual == AttributeKind::ints || actual == AttributeKind::reals;
  return actual == kind;
}

void expect_attributes(const Op& op) {
  constexpr std::array<std::string_view, 7> kKindNames{"an integer",         "a real number",   "a string",
                                                       "a list of integers", "a list of reals", "a number",
                                                       "a list of numbers"};
  const auto& specs = op.def->attributes;
  for (const auto& entry : op.attributes.entries()) {
    if (std::ranges::find(specs, entry.first, &AttributeSpec::name) != specs.end()) continue;
    std::vector<std::string> names;
    names.reserve(specs.size());
    for (const AttributeSpec& spec : specs) names.emplace_back(spec.name);
    expect(false, op, "unknown attribute '{}'{}", entry.first, did_you_mean(entry.first, names));
  }
  for (const AttributeSpec& spec : specs) {
    const Attribute* attribute = op.attributes.find(spec.name);
    expect(attribute != nullptr && has_kind(*attribute, spec.kind), op, "needs the attribute '{}', {}",
           spec.name, kKindNames.at(static_cast<size_t>(spec.kind)));
  }
}

void expect_valid_type(const Op& op, const TensorType& type) {
  if (is_valid_shape(type.shape) && type.rank() <= kMaxRank) return;
  expect(type.rank() <= kMaxRank, op, "the result has {} axes, but the limit is {}", type.rank(), kMaxRank);
  expect(false, op, "the result's shape {} needs positive sizes and at most 2^48 elements",
         to_string(type.shape));
}

}  // namespace

const std::vector<const OpDef*>& all_op_defs() {
  static const std::vector<const OpDef*> defs{&kAbs,
                                              &kAdd,
                                              &kAllGather,
                                              &kAllReduce,
                                              &kAnd,
                                              &kArgmax,
                                              &kArgsort,
                                              &kArgument,
                                              &kAtan2,
                                              &kAttention,
                                              &kAttentionGrad,
                                              &kAttentionPart,
                                              &kBits,
                                              &kBroadcast,
                                              &kCheck,
                                              &kCheckCondition,
                                              &kCheckNonFinite,
                                              &kCheckpoint,
                                              &kConcat,
                                              &kCond,
                                              &kConstant,
                                              &kConv,
                                              &kConvInputGrad,
                                              &kConvWeightGrad,
                                              &kConvert,
                                              &kCos,
                                              &kCrossEntropy,
                                              &kCumsum,
                                              &kCustomVjp,
                                              &kDiv,
                                              &kDot,
                                              &kEq,
                                              &kErf,
                                              &kErfc,
                                              &kErfinv,
                                              &kExp,
                                              &kExpm1,
                                              &kFloor,
                                              &kFloorDiv,
                                              &kFmod,
                                              &kFromHost,
                                              &kFromReplica,
                                              &kFused,
                                              &kGather,
                                              &kGatherShards,
                                              &kGrad,
                                              &kInput,
                                              &kIota,
                                              &kLe,
                                              &kLgamma,
                                              &kLog,
                                              &kLog1p,
                                              &kLogSoftmax,
                                              &kLogistic,
                                              &kLt,
                                              &kMaxPool,
                                              &kMaximum,
                                              &kMinimum,
                                              &kMoments,
                                              &kMul,
                                              &kNe,
                                              &kNeg,
                                              &kNormalize,
                                              &kNot,
                                              &kOr,
                                              &kOutput,
                                              &kPad,
                                              &kParameterGradient,
                                              &kPause,
                                              &kPolygamma,
                                              &kPow,
                                              &kRandom,
                                              &kRead,
                                              &kReduceMax,
                                              &kReduceMin,
                                              &kReduceScatter,
                                              &kReduceSum,
                                              &kRelu,
                                              &kReport,
                                              &kResample,
                                              &kReshape,
                                              &kRsqrt,
                                              &kMix,
                                              &kScan,
                                              &kScatterAdd,
                                              &kScatterMax,
                                              &kScatterMin,
                                              &kScatterSet,
                                              &kScatterShards,
                                              &kChunked,
                                              &kForget,
                                              &kSelect,
                                              &kShiftLeft,
                                              &kShiftRight,
                                              &kSign,
                                              &kSin,
                                              &kSlice,
                                              &kSoftmax,
                                              &kSoftplus,
                                              &kSqrt,
                                              &kStopGradient,
                                              &kSub,
                                              &kTanh,
                                              &kTensor,
                                              &kToHost,
                                              &kTranspose,
                                              &kUnshared,
                                              &kVariable,
                                              &kVectorNorm,
                                              &kWindow,
                                              &kWindowSum,
                                              &kWithGradientOf,
                                              &kWrite,
                                              &kXor,
                                              &kYield};
  return defs;
}

const OpDef* find_op_def(std::string_view name) {
  const auto& defs = all_op_defs();
  const auto found = std::ranges::find(defs, name, &OpDef::name);
  return found != defs.end() ? *found : nullptr;
}

Types infer_types(const Op& op) {
  const OpDef& def = *op.def;
  expect(def.operands == kVariadic || std::ssize(op.operands) == def.operands, op,
         "takes {} operand(s), but has {}", def.operands, op.operands.size());
  expect(std::ssize(op.regions) == def.regions, op, "cannot have {} region(s)", op.regions.size());
  expect_attributes(op);
  if (def.declares_type) {
    expect(op.results.size() == 1, op, "needs one result, with its type");
    expect_valid_type(op, op.type());
  }
  Types types = def.infer(op);
  for (const TensorType& type : types) expect_valid_type(op, type);
  return types;
}

}  // namespace gradplan::ir
