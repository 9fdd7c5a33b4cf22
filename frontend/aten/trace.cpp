#include "frontend/aten/trace.h"

#include <nlohmann/json.hpp>

#include "frontend/aten/operators.h"
#include "frontend/ops/views.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/grad.h"
#include "ir/invalid_op.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "support/module_name.h"

namespace gradplan::aten {
namespace {

const std::string& text_in(const Json& json, const char* key) {
  return json.at(key).get_ref<const std::string&>();
}

bool has_elements(const Json& declaration) {
  return !declaration.is_null() && !is_empty(declared_type(declaration));
}

std::string name_of_exchange(const Call& call) { return call.has("name") ? call.text("name") : ""; }

Value collective(const std::string& op, const Call& call, Value value) {
  const int64_t replicas = call.integer("replicas");
  if (op == "all_gather") return ir::all_gather(value, replicas);
  if (op == "from_replica") return ir::from_replica(value, replicas, call.integer("root"));
  if (op == "reduce_scatter") {
    if (value.shape()[0] != replicas) call.refuse("it needs one part for each rank");
    return ir::reduce_scatter(value);
  }
  const std::string combiner = call.text("combiner");
  if (combiner == "mean" && !is_float(value.dtype())) call.refuse("only floats can be averaged");
  return combiner == "mean" ? ir::mean_over_replicas(value, replicas)
                            : ir::all_reduce(value, replicas, combiner);
}

/// Arithmetic on narrow floats keeps f32's bits until a conversion, and PyTorch rounds each operator's
/// result.
Value as_stored(Value x) {
  if (!is_narrow(x.dtype())) return x;
  Value source = x;
  while (source.op().def->kind == ir::OpKind::movement && source.op().operands.size() == 1)
    source = source.op().operands[0];
  const ir::OpKind kind = source.op().def->kind;
  const bool is_rounded = kind == ir::OpKind::movement || kind == ir::OpKind::structure ||
                          source.is(ir::kConvert) || source.is(ir::kInput) || source.is(ir::kRead);
  return is_rounded ? x : ir::convert(ir::convert(x, DType::f32), x.dtype());
}

Value arriving(Value given, const Call& call) {
  if (call.has("after")) ir::set_arrival(given, call.integer("after"));
  return given;
}

/// Builds the function of one entry.
class EntryReader {
 public:
  EntryReader(ir::Module& module, const Json& entry)
      : entry_(entry), builder_(module.add_function(text_in(entry, "name"))), state_(module, builder_) {}

  void read() {
    read_nodes(entry_.at("nodes"));
    state_.commit();
  }

 private:
  void read_nodes(const Json& nodes) {
    for (const Json& node : nodes) {
      locate(node);
      const std::string& op = text_in(node, "op");
      const Json& args = node.at("args");
      if (op == "write" || op == "output") {
        deliver(op, args);
      } else if (op == "pause") {
        ir::pause(builder_, text_in(args, "name"), scope_.value(args.at("value")));
      } else if (op == "require") {
        require(args);
      } else if (op == "checkpoint") {
        checkpoint(args);
      } else if (op == "cond") {
        define(op, node.at("out"), cond(args));
      } else {
        const Json& out = node.at("out");
        define(op, out, std::ranges::any_of(out, has_elements) ? evaluate(op, args, out) : Values{});
      }
    }
  }

  void locate(const Json& node) {
    const auto place = node.find("loc");
    if (place == node.end() || place->is_null()) return;
    builder_.location.file = entry_.at("files").at(place->at(0).get<size_t>()).get_ref<const std::string&>();
    builder_.location.line = place->at(1);
    set_module(builder_.location, node.value("module", ""));
  }

  void define(const std::string& op, const Json& out, Values values) {
    values.resize(out.size());
    for (size_t i = 0; i < out.size(); ++i) {
      if (out[i].is_null()) continue;
      const TensorType type = declared_type(out[i]);
      Value value = is_empty(type) ? Value() : values[i];
      if (value) {
        internal_check(value.shape() == type.shape, "{}: {} gives the shape {}, where PyTorch's is {}",
                       to_string(builder_.location), op, to_string(value.shape()), to_string(type.shape));
        if (value.dtype() != type.dtype) value = ops::to(value, type.dtype);
      }
      scope_.define(out[i], value);
    }
  }

  void deliver(const std::string& op, const Json& args) {
    const Value value = scope_.value(args.at("value"));
    if (!value) return;
    if (op == "write") {
      state_.assign(text_in(args, "state"), value);
    } else {
      ir::output(text_in(args, "name"), value);
    }
  }

  void require(const Json& args) const {
    const Value holds = scope_.value(args.at("holds"));
    const Json& shown = args.at("shown");
    if (holds) ir::require(holds, text_in(args, "message"), shown.is_null() ? holds : scope_.value(shown));
  }

  Values evaluate(const std::string& op, const Json& args, const Json& out) {
    Call call(op, args, scope_, generator_);
    call.result = declared_type(*std::ranges::find_if(out, has_elements));
    if (op.find('.') != std::string::npos) {
      const Operator& found = find_operator(op);
      const ops::Generator::Seeds seeds(generator_, call.optional<Values>("seeds").value_or(Values()));
      call.widens = !found.takes_narrow || call.mixes_floats();
      Values values =
          (found.lower_empty && call.has_empty_tensor() ? found.lower_empty : found.lower)(call).values;
      for (Value& value : values) value = value ? as_stored(value) : value;
      return values;
    }
    if (op == "input") return {arriving(ir::input(builder_, call.text("name"), call.result), call)};
    if (op == "read") {
      const Value value = arriving(state_.initial(call.text("state")), call);
      return {call.has("unshared") ? ir::unshared(value) : value};
    }
    if (op == "constant") return {ops::tensor(builder_, call.result, call.get<ops::Arguments>("values"))};
    if (op == "grad") return grad(args);
    if (op == "view_scatter") return {view_scatter(call, args.at("view"))};
    if (op == "custom_vjp") return custom_vjp(call, args);
    const Value value = call.tensor("value");
    if (call.has("replicas")) return {ir::carrying(name_of_exchange(call), collective(op, call, value))};
    if (!is_float(value.dtype())) return {value};
    if (op == "stop_gradient") return {ir::stop_gradient(value)};
    if (op == "parameter_gradient") {
      const Value marked = ir::parameter_gradient(value);
      marked->name = name_of_exchange(call);
      return {marked};
    }
    if (op == "variable") return {ir::variable(value)};
    internal_check(op == "with_gradient_of", "the trace has the unknown node '{}'", op);
    return {ir::with_gradient_of(value, call.tensor("gradient_of"))};
  }

  const Operator& find_operator(const std::string& op) const {
    const auto& operators = operator_table().operators();
    const auto found = operators.find(op);
    user_check(found != operators.end(), builder_.location, "the operator {} is not supported", op);
    return found->second;
  }

  /// The values of a list, without its empty tensors.
  Values present(const Json& references) const {
    Values values;
    for (const Json& reference : references) {
      if (const Value value = scope_.value(reference)) values.push_back(value);
    }
    return values;
  }

  /// `values` in the places of the tensors that present(references) gives.
  Values in_places_of(const Json& references, const Values& values) const {
    Values placed;
    auto next = values.begin();
    for (const Json& reference : references) placed.push_back(scope_.value(reference) ? *next++ : Value());
    return placed;
  }

  Values grad(const Json& args) const {
    const Values outputs = present(args.at("outputs"));
    Values gradients = present(args.at("inputs"));
    if (outputs.empty()) {
      for (Value& gradient : gradients) gradient = ir::full_like(gradient, 0);
    } else {
      const Values cuts = args.contains("cuts") ? present(args.at("cuts")) : Values();
      gradients = ir::grad_with_cuts(outputs, gradients, present(args.at("cotangents")), cuts);
    }
    return in_places_of(args.at("inputs"), gradients);
  }

  Value view_scatter(const Call& call, const Json& steps) {
    const Value base = call.tensor("base");
    if (call.has_empty_tensor()) return base;
    Value view = base;
    for (const Json& step : steps) {
      const std::string& op = text_in(step, "op");
      Call viewing(op, step.at("args"), scope_, generator_);
      viewing.viewed = view;
      view = find_operator(op).lower(viewing).values.at(step.value("result", 0));
    }
    return ops::write_through(base, view, call.tensor("value"));
  }

  Values custom_vjp(const Call& call, const Json& args) {
    const Json& backward = args.at("backward");
    const Location own_location = builder_.location;
    const auto gradients = [&](const Values& arguments) {
      const auto middle = arguments.begin() + std::ssize(arguments) / 2;
      define("custom_vjp", backward.at("results"),
             in_places_of(args.at("outputs"), {arguments.begin(), middle}));
      define("custom_vjp", backward.at("cotangents"),
             in_places_of(args.at("outputs"), {middle, arguments.end()}));
      read_nodes(backward.at("nodes"));
      builder_.location = own_location;
      Values values;
      for (size_t i = 0; i < args.at("inputs").size(); ++i) {
        const Json& gradient = backward.at("gradients").at(i);
        if (scope_.value(args.at("inputs")[i]))
          values.push_back(gradient.is_null() ? Value() : scope_.value(gradient));
      }
      return values;
    };
    const Values results = ir::custom_vjp(call.nonempty("outputs"), call.nonempty("inputs"),
                                          backward.is_null() ? ir::RegionFunction() : gradients);
    return in_places_of(args.at("outputs"), results);
  }

  Values cond(const Json& args) {
    const Location own_location = builder_.location;
    const auto read_branch = [&](const char* name) {
      read_nodes(args.at(name).at("nodes"));
      builder_.location = own_location;
      return present(args.at(name).at("results"));
    };
    const Values results = ir::cond(
        scope_.value(args.at("condition")), [&] { return read_branch("if_true"); },
        [&] { return read_branch("if_false"); });
    return in_places_of(args.at("if_true").at("results"), results);
  }

  void checkpoint(const Json& args) {
    const Json& references = args.at("results");
    const Values results = in_places_of(references, ir::checkpoint(builder_, [&] {
                                          read_nodes(args.at("nodes"));
                                          return present(references);
                                        }));
    for (size_t i = 0; i < results.size(); ++i) scope_.replace(references[i], results[i]);
  }

  const Json& entry_;
  ir::Builder builder_;
  ops::StepState state_;
  ops::Generator generator_{state_};
  Scope scope_{builder_};
};

StateVariable state_variable(const Json& declaration) {
  const std::optional<StateRole> role = parse_state_role(text_in(declaration, "role"));
  internal_check(role.has_value(), "the trace has the unknown role '{}'", text_in(declaration, "role"));
  return {text_in(declaration, "name"),
          declared_type(declaration),
          *role,
          {.a = declaration.value("fresh", 0.0)}};
}

}  // namespace

ir::Module read_trace(std::string_view json) {
  try {
    const Json trace = Json::parse(json);
    ir::Module module;
    for (const Json& declaration : trace.at("state")) {
      if (has_elements(declaration)) module.state.push_back(state_variable(declaration));
    }
    for (const Json& entry : trace.at("entries")) EntryReader(module, entry).read();
    return module;
  } catch (const Json::exception& error) {
    internal_error("the trace is malformed: {}", error.what());
  } catch (const ir::InvalidOp& error) {
    internal_error("{}", error.what());
  }
}

std::vector<std::string> operator_names() {
  std::vector<std::string> names;
  for (const auto& entry : operator_table().operators()) names.push_back(entry.first);
  return names;
}

}  // namespace gradplan::aten
