#include "ir/verifier.h"

#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>

#include "ir/conditions.h"
#include "ir/non_finite.h"
#include "ir/ops/rules.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/tables.h"
#include "support/compile_monitor.h"
#include "support/suggest.h"

namespace gradplan::ir {
namespace {

using StateByName = std::unordered_map<std::string_view, const StateVariable*>;
/// What a function takes or touches: an op's name and the name that it refers to.
using Interface = std::set<std::pair<std::string_view, std::string_view>>;

class FunctionVerifier {
 public:
  FunctionVerifier(const Function& function, const StateByName& state)
      : function_(function), state_(state), in_scope_(function) {}

  /// `owner` is the op that the block is a region of, or null.
  void verify_block(const Block& block, const Op* owner) {
    const size_t arguments = owner != nullptr ? arguments_of(block).size() : 0;
    for (size_t i = 0; i < block.size(); ++i) {
      const auto& op = block[i];
      stop_if_cancelled();
      verify_types(*op);
      if (op->is(kYield)) {
        expect(owner != nullptr && op == block.back(), *op, "must be the last op of a region");
      } else if (op->is(kArgument)) {
        expect(i < arguments && !owner->is(kFused), *op,
               "must be at the start of a region that takes arguments");
      } else if (is_data_check(*op) || op->is(kGrad) || op->is(kForget) || !op->regions.empty()) {
        expect(owner == nullptr || !owner->is(kFused), *op, "cannot be in a fused region");
        verify_boundary(*op);
      } else if (op->def->kind == OpKind::effect || op->is(kInput) || op->is(kRead)) {
        expect(owner == nullptr, *op, "cannot be in a region");
        verify_boundary(*op);
      }
      internal_check(op->function == &function_ && op->id < function_.ids && in_scope_[*op] == nullptr,
                     "{} has no id of its own", op->def->name);
      in_scope_[*op] = op.get();
    }
    for (const auto& op : block) in_scope_[*op] = nullptr;
  }

  /// After the body's block.
  void verify_statuses_at_pauses() const {
    const int64_t reports = checks_ > 0 && first_check_->is(kReport) ? checks_ : 0;
    int64_t reported = 0;
    for (const auto& op : function_.body) {
      if (!op->is(kPause)) continue;
      const int64_t checks = op->attributes.integer("checks");
      expect(checks >= reported && checks <= reports, *op, "'checks' is {}, but must be from {} to {}",
             checks, reported, reports);
      reported = checks;
    }
  }

  const Interface& signature() const { return signature_; }

 private:
  void verify_types(const Op& op) {
    for (const Value operand : op.operands) {
      const Op& source = operand.op();
      expect(source.id < function_.ids && in_scope_[source] == &source, op,
             "uses a value that is not defined before it");
    }
    for (const Block& region : op.regions) verify_block(region, &op);
    const Types types = infer_types(op);
    expect(types.size() == op.results.size(), op, "has {} results, not {}", types.size(), op.results.size());
    for (size_t i = 0; i < types.size(); ++i) {
      const Result& result = op.results[i];
      expect_same_type(op, result.type, types[i]);
      expect(result.layout.empty() || is_permutation(result.layout, result.type.rank()), op,
             "the layout {} is not a permutation of the result's axes", to_string(result.layout));
    }
  }

  void verify_check(const Op& op) {
    if (checks_++ == 0) first_check_ = &op;
    expect(op.is(kReport) == first_check_->is(kReport), op, "a function has checks or reports, not both");
    expect(!op.is(kReport) ||
               (op.operands == first_check_->operands && op.attributes.integer("check") == checks_),
           op, "reports must share one status, and count from 1");
  }

  void verify_boundary(const Op& op) {
    if (is_data_check(op) || op.is(kCheckNonFinite) || op.is(kReport)) verify_check(op);
    if (op.is(kInput) || op.is(kOutput) || op.is(kPause)) {
      const std::string& name = op.attributes.text("name");
      expect(signature_.emplace(op.is(kInput) ? kInput.name : kOutput.name, name).second, op,
             "the name '{}' is used twice", name);
    }
    if (!op.is(kRead) && !op.is(kWrite)) return;
    const std::string& name = op.attributes.text("state");
    const auto found = state_.find(name);
    if (found == state_.end()) {
      std::vector<std::string> names;
      for (const auto& entry : state_) names.emplace_back(entry.first);
      std::ranges::sort(names);
      expect(false, op, "there is no state '{}'{}", name, did_you_mean(name, names));
    }
    expect_same_type(op, found->second->type, op.is(kRead) ? op.type() : op.operands[0].type());
    expect(state_uses_.emplace(op.def, found->second).second, op, "the function already does this to '{}'",
           name);
  }

  const Function& function_;
  const StateByName& state_;
  IdTable<const Op*> in_scope_;
  Interface signature_;
  std::set<std::pair<const OpDef*, const StateVariable*>> state_uses_;
  const Op* first_check_ = nullptr;
  int64_t checks_ = 0;
};

void verify_state(const StateVariable& variable) {
  const TensorType& type = variable.type;
  const Initializer& initializer = variable.initializer;
  if (!is_valid_shape(type.shape))
    user_error("state '{}' has the invalid shape {}", variable.name, to_string(type.shape));
  user_check(!variable.is_sharded() || (is_valid_shape(variable.whole_shape) && type.rank() == 1),
             "the shard '{}' needs one axis, and a valid shape for the whole", variable.name);
  user_check(variable.role != StateRole::seed || type == TensorType{DType::i64, {}},
             "the seed '{}' must be an i64 scalar", variable.name);
  user_check(variable.role != StateRole::hyperparameter || type.rank() == 0,
             "the hyperparameter '{}' must be a scalar", variable.name);
  user_check(initializer.kind == Initializer::Kind::constant ||
                 (is_float(type.dtype) && std::isfinite(initializer.a) && std::isfinite(initializer.b)),
             "state '{}' needs a float type and finite numbers for a random initializer", variable.name);
}

}  // namespace

void verify(const Module& module) {
  StateByName state;
  for (const StateVariable& variable : module.state) {
    user_check(state.emplace(variable.name, &variable).second, "state '{}' is declared twice", variable.name);
    verify_state(variable);
  }
  std::map<std::string, Interface> signatures;
  for (const auto& function : module.functions) {
    FunctionVerifier verifier(*function, state);
    verifier.verify_block(function->body, nullptr);
    verifier.verify_statuses_at_pauses();
    verify_pauses(function->body);
    const Interface& first = signatures.try_emplace(function->name, verifier.signature()).first->second;
    const auto is_output = [](const auto& entry) { return entry.first == kOutput.name; };
    user_check(std::ranges::equal(first | std::views::filter(is_output),
                                  verifier.signature() | std::views::filter(is_output)),
               "the variants of @{} must have the same outputs", function->name);
  }
}

}  // namespace gradplan::ir
