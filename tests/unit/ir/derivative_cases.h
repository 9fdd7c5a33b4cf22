#pragma once

#include <fmt/core.h>

#include <string>
#include <vector>

namespace gradplan::ir {

/// One op in text form, and the range that its float inputs are drawn from.
struct DerivativeCase {
  std::string inputs;
  std::string op;
  double low = -1;
  double high = 1;
};

/// Each convolution of the trio, with each geometry.
inline void add_convolutions(std::vector<DerivativeCase>& cases) {
  struct Geometry {
    std::string x, weight, y, attributes;
  };
  // clang-format off
  const std::vector<Geometry> geometries{
      {"2,2,5", "3,2,3", "2,3,3", "stride = [1], dilation = [1], padding = [0], groups = 1"},
      {"1,2,7", "2,2,3", "1,2,4", "stride = [2], dilation = [1], padding = [1], groups = 1"},
      {"1,4,8", "2,2,3", "1,2,4", "stride = [2], dilation = [2], padding = [2], groups = 2"},
      {"1,1,13", "2,1,4", "1,2,3", "stride = [3], dilation = [2], padding = [1], groups = 1"},
      {"1,2,9", "1,2,2", "1,1,2", "stride = [4], dilation = [1], padding = [-1], groups = 1"},
      {"2,1,2", "1,1,3", "2,1,3", "stride = [3], dilation = [1], padding = [4], groups = 1"},
      {"1,2,5,4", "4,1,3,2", "1,4,3,2", "stride = [2,1], dilation = [1,2], padding = [1,0], groups = 2"},
      {"1,1,3,4,3", "2,1,2,2,1", "1,2,2,2,2", "stride = [1,2,2], dilation = [1,1,1], padding = [0,0,0], groups = 1"}};
  // clang-format on
  for (const Geometry& g : geometries) {
    const auto add = [&](const std::string& op, const std::string& a, const std::string& b,
                         const std::string& r) {
      cases.push_back({fmt::format("%a: f64[{}], %b: f64[{}]", a, b),
                       fmt::format("%r = {} %a, %b {{{}}} : f64[{}]", op, g.attributes, r)});
    };
    add("conv", g.x, g.weight, g.y);
    add("conv_input_grad", g.y, g.weight, g.x);
    add("conv_weight_grad", g.x, g.y, g.weight);
  }
}

inline std::vector<DerivativeCase> derivative_cases() {
  const std::string matrix = "%a: f64[3,4]";
  const std::string cube = "%a: f64[2,3,4]";
  const std::string pair = "%a: f64[3,4], %b: f64[3,4]";
  // clang-format off
  std::vector<DerivativeCase> cases{
      {pair, "%r = div %a, %b", 0.5, 2},
      {pair, "%r = div %a, %b", -2, -0.5},
      {pair, "%r = fmod %a, %b", -3, 3},
      {pair, "%r = pow %a, %b", 0.5, 2},
      {matrix, "%r = pow %a, 3.0"},
      {matrix, "%r = pow %a, 2.0"},
      {matrix, "%r = pow %a, -0.5", 0.5, 2},
      {matrix, "%r = pow 2.5, %a"},
      {matrix, "%r = mul %a, %a"},
      {matrix, "%r = maximum %a, %a"},
      {"%c: bool[3,4], " + pair, "%r = select %c, %a, %b"},
      {"%c: bool[3,4], " + matrix, "%r = select %c, 0.5, %a"},
      {"%a: f32[3,4]", "%r = convert %a : f64[3,4]"},
      {matrix, "%r = convert %a : f64[3,4]"},

      {"%a: f64[]", "%r = broadcast %a {axes = []} : f64[2,3]"},
      {matrix, "%r = broadcast %a {axes = [0,2]} : f64[3,2,4,2]"},
      {cube, "%r = reshape %a : f64[4,1,6]"},
      {"%a: f64[1,1]", "%r = reshape %a : f64[]"},
      {matrix, "%r = transpose %a {permutation = [1,0]}"},
      {cube, "%r = transpose %a {permutation = [1,2,0]}"},
      {matrix, "%r = slice %a {start = [1,0], stop = [3,3], step = [1,1]}"},
      {"%a: f64[7,6]", "%r = slice %a {start = [1,2], stop = [7,5], step = [2,5]}"},
      {matrix, "%r = pad %a {low = [1,0], high = [0,2], interior = [0,0], value = 0.0}"},
      {matrix, "%r = pad %a {low = [2,1], high = [1,0], interior = [1,2], value = 0.75}"},
      {"%a: f64[3,1], %b: f64[3,4], %c: f64[3,2]", "%r = concat %a, %b, %c {axis = 1}"},
      {pair, "%r = concat %a, %b, %a {axis = 0}"},

      {"%a: f64[3,2], %b: f64[2,4]", R"(%r = dot %a, %b {equation = "ik,kj->ij"})"},
      {"%a: f64[2,3], %b: f64[4,2]", R"(%r = dot %a, %b {equation = "ki,jk->ji"})"},
      {"%a: f64[2,3,4], %b: f64[4,2,2]", R"(%r = dot %a, %b {equation = "bik,kbj->jbi"})"},
      {"%a: f64[2,3,4], %b: f64[4,3]", R"(%r = dot %a, %b {equation = "ikl,lk->i"})"},
      {"%a: f64[3], %b: f64[4]", R"(%r = dot %a, %b {equation = "i,j->ij"})"},
      {"%a: f64[], %b: f64[4]", R"(%r = dot %a, %b {equation = ",j->j"})"},
      {pair, R"(%r = dot %a, %b {equation = "ij,ij->"})"},
      {pair, R"(%r = dot %a, %b {equation = "ij,ij->ji"})"},
      {matrix, R"(%r = dot %a, %a {equation = "ik,jk->ij"})"},

      {"%a: f64[2,6]", "%r = window %a {axis = 1, size = 2, stride = 2, dilation = 1}"},
      {"%a: f64[6,2]", "%r = window %a {axis = 0, size = 3, stride = 1, dilation = 1}"},
      {"%a: f64[12]", "%r = window %a {axis = 0, size = 3, stride = 3, dilation = 2}"},
      {"%a: f64[4,2,3]", "%r = window_sum %a {axis = 0, size = 3, stride = 1, dilation = 1} : f64[6,2]"},
      {"%a: f64[3,3]", "%r = window_sum %a {axis = 0, size = 3, stride = 3, dilation = 2} : f64[12]"},
      {matrix, "%r = resample %a {axis = 0, starts = [0,1,3,4,6], indices = [0,0,1,1,1,2], "
               "weights = [1.0,0.5,0.5,1.0,0.25,0.75]}"},
      // An empty row, an index that repeats, and one that no row uses.
      {matrix, "%r = resample %a {axis = 1, starts = [0,3,3,4], indices = [3,0,3,1], weights = [0.5,-1.0,2.0,1.5]}"},
      {"%a: f64[2,4,4]", "%r, %tap = max_pool %a {size = [2,2], stride = [2,2], dilation = [1,1]}"},
      {"%a: f64[6,5]", "%r, %tap = max_pool %a {size = [3,2], stride = [2,1], dilation = [1,2]}"},
      {"%a: f64[2,7]", "%r, %tap = max_pool %a {size = [2], stride = [3], dilation = [1]}"},

      {matrix, "%r = variable %a"},
      {"%a: f64[3,2,3]", "%r = mix %a {axes = [0,2], rows = 2, matrix = [1.0,0.0,-2.0,0.5,0.5,1.0]}"},
      {matrix, "%r = with_gradient_of %a, %a"},
      {pair, "%r = checkpoint {\n %s = sin %a\n %t = mul %s, %b\n %u = tanh %t\n yield %u\n}"},
      {pair + ", %c: bool[]", "%r = cond %c {\n %t = mul %a, %b\n yield %t\n} {\n %u = div %b, %a\n yield %u\n}", 0.5, 2},
      // The backward is right, and takes a gradient of its own.
      {matrix, "%y = exp %a\n %r = custom_vjp %y, %a {outputs = 1} {\n %e = argument : f64[3,4]\n"
               "%dy = argument : f64[3,4]\n %x = variable %a\n %again = exp %x\n"
               "%dx = grad %again, %dy, %x {outputs = 1}\n yield %dx\n}"},
      // The indices are from 0 to 2: they repeat, and are out of range on an axis of size 2.
      {matrix + ", %i: i64[3,6]", "%r = gather %a, %i {axis = 1}"},
      {cube + ", %i: u8[3,3,4]", "%r = gather %a, %i {axis = 0}"},
      {matrix, "%r = cumsum %a {axis = 0, reverse = 0}"},
      {"%a: f64[2,19]", "%r = cumsum %a {axis = 1, reverse = 1}"},
      {"%q: f64[2,3,4], %k: f64[2,5,4], %v: f64[2,5,2]", "%r = attention %q, %k, %v {causal = 1, scale = 0.7}"},
      {"%q: f64[3,2], %k: f64[4,2], %v: f64[4,3], %m: f64[3,4]", "%r = attention %q, %k, %v, %m {causal = 0, scale = 1.5}"},
      {"%q: f64[3,2], %k: f64[4,2], %v: f64[4,3], %m: f64[3,4], %kept: bool[3,4]",
       "%r = attention %q, %k, %v, %m, %kept {causal = 1, scale = 1.5}"},
      {"%q: f64[3,2], %k: f64[4,2], %v: f64[4,3], %kept: bool[3,4]", "%r = attention %q, %k, %v, %kept {causal = 0, scale = 1.5}"},

      {matrix + ", %label: u8[3]", "%r = cross_entropy %a, %label {axis = 1}"},
      {cube + ", %label: i64[2,4]", "%r = cross_entropy %a, %label {axis = 1}"},
      // Some of these labels name no class.
      {"%a: f64[2,9], %label: i32[9]", "%r = cross_entropy %a, %label {axis = 0}"},
      // Large enough for the moments to be taken example by example.
      {"%a: f64[3,2,16]", "%r, %variance = moments %a {axes = [0,2]}"},
      {"%a: f64[3,2,16]", "%r = normalize %a {axes = [0,2], epsilon = 1e-5}"}};
  // clang-format on
  for (const std::string op :
       {"neg", "abs", "exp", "expm1", "tanh", "logistic", "erf", "sin", "cos", "relu", "softplus"}) {
    cases.push_back({matrix, "%r = " + op + " %a", -2, 2});
  }
  for (const std::string op : {"sqrt", "rsqrt", "log", "log1p"})
    cases.push_back({matrix, "%r = " + op + " %a", 0.5, 3});
  cases.push_back({pair, "%r = atan2 %a, %b", 0.5, 2});
  cases.push_back({pair, "%r = atan2 %a, %b", -2, -0.5});
  cases.push_back({matrix, "%r = erfc %a", -2, 3});
  cases.push_back({matrix, "%r = erfinv %a", -0.8, 0.8});
  for (const std::string op : {"lgamma %a", "polygamma %a {order = 1}"}) {
    cases.push_back({matrix, "%r = " + op, 0.5, 14});
    cases.push_back({matrix, "%r = " + op, -2.7, -2.3});
  }
  for (const std::string op : {"add", "sub", "mul", "maximum", "minimum"})
    cases.push_back({pair, "%r = " + op + " %a, %b"});
  for (const std::string axes : {"[1]", "[0,2]", "[0,1,2]"}) {
    for (const std::string op : {"reduce_sum", "reduce_max", "reduce_min", "vector_norm"})
      cases.push_back({cube, fmt::format("%r = {} %a {{axes = {}}}", op, axes)});
    cases.push_back({cube, "%r, %variance = moments %a {axes = " + axes + "}"});
    cases.push_back({cube, "%r = normalize %a {epsilon = 0.1, axes = " + axes + "}"});
  }
  for (const std::string op : {"softmax", "log_softmax"}) {
    for (const int axis : {0, 1, 2})
      cases.push_back({cube, fmt::format("%r = {} %a {{axis = {}}}", op, axis)});
  }
  for (const int reverse : {0, 1}) {
    cases.push_back(
        {"%start: f64[4], %rows: f64[3,4], %w: f64[4]",
         fmt::format(
             "%r, %stack = scan %start, %rows {{trips = 3, carried = 1, reverse = {}}} {{\n"
             "%h = argument : f64[4]\n %x = argument : f64[4]\n %hw = mul %h, %w\n %sum = add %hw, %x\n"
             "%next = tanh %sum\n yield %next, %hw\n}}",
             reverse)});
  }
  for (const std::string op : {"scatter_add", "scatter_set", "scatter_max", "scatter_min"}) {
    cases.push_back({matrix + ", %i: i32[3,5], %u: f64[3,5]", "%r = " + op + " %a, %i, %u {axis = 1}"});
    cases.push_back({"%a: f64[2,9], %i: i64[1,9], %u: f64[1,9]", "%r = " + op + " %a, %i, %u {axis = 0}"});
  }
  cases.push_back({pair, "%r, %other = all_reduce %a, %b {replicas = 3, combiner = \"sum\"}"});
  cases.push_back({matrix, "%r = all_gather %a {replicas = 2}"});
  cases.push_back({"%a: f64[3,4]", "%r = reduce_scatter %a {replicas = 3}"});
  for (const std::string op : {"parameter_gradient", "unshared"})
    cases.push_back({matrix, "%r = " + op + " %a"});
  add_convolutions(cases);
  return cases;
}

}  // namespace gradplan::ir
