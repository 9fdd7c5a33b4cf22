#include "runtime/cuda/tuning/ways.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "plan/launches.h"
#include "support/hash.h"
#include "support/overloaded.h"

namespace gradplan::runtime::cuda {
namespace {

constexpr int kMaxLibraryWays = 4;
constexpr int64_t kSlotAlignment = 16;

uint64_t hash_text(std::string_view text, uint64_t seed = 0) {
  return hash_bytes(std::as_bytes(std::span(text)), seed);
}

/// Alignments come from the plan and not from addresses, so that the bits of results do not depend on those.
std::vector<LibraryArgument> library_arguments(const TunedLaunch& tuned, const plan::LibraryRoute& route) {
  std::vector<LibraryArgument> arguments;
  for (const int64_t argument : route.arguments) {
    const plan::Buffer& buffer = tuned.buffer(argument);
    arguments.push_back({buffer.type.dtype, buffer.bytes,
                         buffer.space == plan::Space::arena ? plan::kMaxAlignment : kSlotAlignment});
  }
  return arguments;
}

std::string describe(const plan::LibraryProduct& product) {
  std::string text = fmt::format("{} {} {} {} {} {} {}", product.batch, product.m, product.n, product.k,
                                 product.allows_tf32, product.bias, product.addend);
  for (const auto& [offset, batch, row, column] : {product.a, product.b, product.c})
    text += fmt::format(" {} {} {} {}", offset, batch, row, column);
  return text;
}

std::string describe(const plan::LibraryConvolution& convolution) {
  const auto& [result, image, weight, output, stride, dilation, before, after, allows_tf32] = convolution;
  std::string text = fmt::format("{} {} {} {} {} {}", static_cast<int>(result), stride, dilation, before,
                                 after, allows_tf32);
  for (const plan::View* view : convolution.views())
    text += fmt::format(" {} {} {}", view->offset, view->shape, view->strides);
  return text;
}

}  // namespace

Ways::Ways(const Device& device, const plan::Plan& plan, std::span<const CUfunction> functions)
    : device_(device), plan_(plan), functions_(functions) {}

const Blas& Ways::blas() { return blas_ ? *blas_ : blas_.emplace(); }

const DnnSession* Ways::dnn() { return (dnn_ ? *dnn_ : dnn_.emplace(open_dnn())).get(); }

Algorithm Ways::of_step(const plan::KernelStep& step) const {
  return {.queue = [this, &step, parameters = std::vector<const void*>(step.arguments.size())](
                       std::span<void* const> arguments, CUstream stream) mutable {
    for (size_t i = 0; i < parameters.size(); ++i)
      parameters[i] = static_cast<const void*>(&arguments[step.arguments[i]]);
    device_.launch(functions_[step.kernel], plan_.kernels[step.kernel], const_cast<void**>(parameters.data()),
                   stream);
    return true;
  }};
}

Algorithm Ways::of_kernel(const TunedLaunch& tuned, size_t index) const {
  return {index == 0 ? std::string(kFallbackWay) : fmt::format("tiling {}", index),
          of_step(tuned.call.kernels[index]).queue};
}

std::vector<Algorithm> Ways::tilings(const TunedLaunch& tuned) const {
  std::vector<Algorithm> ways;
  for (size_t index = 1; index < tuned.call.kernels.size(); ++index) ways.push_back(of_kernel(tuned, index));
  return ways;
}

AlgorithmSource Ways::of_library(const TunedLaunch& tuned) {
  if (!tuned.call.library) return each_of({});
  const plan::LibraryRoute& route = *tuned.call.library;
  const std::vector<LibraryArgument> declared = library_arguments(tuned, route);
  const AlgorithmSource calls = std::visit(
      Overloaded{[&](const plan::LibraryProduct& product) { return blas().algorithms(product, declared); },
                 [&](const plan::LibraryConvolution& convolution) {
                   return dnn() != nullptr ? dnn()->algorithms(convolution, declared) : each_of({});
                 }},
      route.operation);
  const Algorithm finish = route.finish ? of_step(*route.finish) : Algorithm();
  return [calls, finish, &route, left = kMaxLibraryWays]() mutable -> std::optional<Algorithm> {
    const std::optional<Algorithm> call = left-- > 0 ? calls() : std::nullopt;
    if (!call) return std::nullopt;
    return Algorithm{fmt::format("{} {}", plan::library_name(route), call->name),
                     [start = call->queue, finish = finish.queue, &route,
                      own = std::vector<void*>(route.arguments.size())](std::span<void* const> arguments,
                                                                        CUstream stream) mutable {
                       for (size_t i = 0; i < own.size(); ++i) own[i] = arguments[route.arguments[i]];
                       return start(own, stream) && (!finish || finish(arguments, stream));
                     }};
  };
}

std::optional<Algorithm> Ways::named(const TunedLaunch& tuned, std::string_view name) {
  for (size_t index = 0; index < tuned.call.kernels.size(); ++index) {
    if (Algorithm way = of_kernel(tuned, index); way.name == name) return way;
  }
  const AlgorithmSource next = of_library(tuned);
  std::optional<Algorithm> way = next();
  while (way && way->name != name) way = next();
  return way;
}

// A kernel's name depends on its place in the plan, so the digest leaves that out.
uint64_t Ways::digest_of(int64_t kernel) {
  constexpr std::string_view kStart = ".entry ";
  const std::string_view ptx(reinterpret_cast<const char*>(plan_.code.data()), plan_.code.size());
  for (size_t at = digests_.empty() ? ptx.find(kStart) : std::string_view::npos; at != std::string_view::npos;
       at = ptx.find(kStart, at)) {
    at += kStart.size();
    const std::string_view name = ptx.substr(at, ptx.find('(', at) - at);
    std::string_view rest = ptx.substr(at, ptx.find("\n}", at) - at);
    uint64_t& digest = digests_[name];
    for (size_t end = 0; !name.empty() && (end = rest.find(name)) != std::string_view::npos;
         rest.remove_prefix(end + name.size()))
      digest = hash_text(rest.substr(0, end), digest);
    digest = hash_text(rest, digest);
  }
  return digests_[plan_.kernels[kernel].name];
}

uint64_t Ways::key_of(const TunedLaunch& tuned) {
  size_t version = 0;
  if (const std::optional<plan::LibraryRoute>& route = tuned.call.library) {
    const bool is_product = std::holds_alternative<plan::LibraryProduct>(route->operation);
    version = is_product ? blas().version() : dnn() != nullptr ? dnn()->version() : 0;
  }
  return hash_text(fmt::format("{} {}", device_.kind(), version), code_key_of(tuned));
}

uint64_t Ways::code_key_of(const TunedLaunch& tuned) {
  std::string text;
  const auto add_step = [&](const plan::KernelStep& step) {
    text +=
        fmt::format(" {} {} {}", digest_of(step.kernel), plan_.kernels[step.kernel].tiles, step.arguments);
  };
  std::ranges::for_each(tuned.call.kernels, add_step);
  if (const std::optional<plan::LibraryRoute>& route = tuned.call.library) {
    text +=
        fmt::format(" {} {} {}", route->is_preferred, route->arguments,
                    std::visit([](const auto& operation) { return describe(operation); }, route->operation));
    for (const auto& [dtype, bytes, alignment] : library_arguments(tuned, *route))
      text += fmt::format(" {} {} {}", to_string(dtype), bytes, alignment);
    if (route->finish) add_step(*route->finish);
  }
  return hash_text(text);
}

}  // namespace gradplan::runtime::cuda
