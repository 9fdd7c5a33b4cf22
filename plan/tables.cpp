#include "plan/tables.h"

#include <cstring>
#include <numeric>
#include <type_traits>

#include "plan_generated.h"
#include "support/overloaded.h"

namespace gradplan::plan {
namespace {

using flatbuffers::Offset;

/// What the file holds as the kernel of a collective, a copy or a tuned call.
constexpr int64_t kNoKernel = -1;

/// No call writes more than one child in its arguments, whose order of evaluation C++ leaves open.
/// That makes the bytes the same whichever compiler built us.
class Encoder {
 public:
  // A field equal to its default is otherwise left out, which would turn -0.0 into 0.0.
  Encoder() { out_.ForceDefaults(true); }

  std::vector<std::byte> finish(const Plan& plan);

 private:
  static uint8_t code(auto enumerator) { return static_cast<uint8_t>(enumerator); }

  static fb::Matrix encode(const Matrix& matrix) {
    return {matrix.offset, matrix.batch_stride, matrix.row_stride, matrix.column_stride};
  }

  template <class T>
  auto encode(const std::vector<T>& items) {
    std::vector<decltype(encode(items[0]))> offsets;
    offsets.reserve(items.size());
    for (const T& item : items) offsets.push_back(encode(item));
    return out_.CreateVector(offsets);
  }

  Offset<flatbuffers::String> encode(const std::string& text) { return out_.CreateSharedString(text); }

  Offset<fb::Location> encode(const Location& location) {
    const auto file = encode(location.file);
    return fb::CreateLocation(out_, file, location.line, encode(location.node));
  }

  Offset<fb::Slot> encode(const Slot& slot) {
    const auto name = encode(slot.name);
    const auto shape = out_.CreateVector(slot.type.shape);
    return fb::CreateSlot(out_, name, code(slot.type.dtype), shape, out_.CreateVector(slot.strides));
  }

  Offset<fb::StateSlot> encode(const StateSlot& state) {
    const auto& [name, type, role, initializer, whole_shape, is_on_host] = state.variable;
    const auto whole = out_.CreateVector(whole_shape);
    const auto aliases = encode(state.aliases);
    return fb::CreateStateSlot(out_, encode(Slot{name, type, state.strides}), code(role),
                               code(initializer.kind), initializer.a, initializer.b, whole, aliases,
                               is_on_host);
  }

  Offset<fb::Buffer> encode(const Buffer& buffer) {
    const auto name = encode(buffer.name);
    const auto shape = out_.CreateVector(buffer.type.shape);
    return fb::CreateBuffer(out_, name, code(buffer.space), buffer.slot, buffer.offset, buffer.bytes,
                            buffer.first, buffer.last, encode(buffer.origin), code(buffer.type.dtype), shape,
                            buffer.is_carried, buffer.after);
  }

  Offset<fb::Kernel> encode(const Kernel& kernel) {
    return fb::CreateKernel(out_, encode(kernel.name), kernel.tiles, kernel.scratch_bytes, kernel.code_offset,
                            kernel.block_threads);
  }

  Offset<fb::LibraryProduct> encode(const LibraryProduct& product) {
    const fb::Matrix a = encode(product.a);
    const fb::Matrix b = encode(product.b);
    const fb::Matrix c = encode(product.c);
    return fb::CreateLibraryProduct(out_, product.batch, product.m, product.n, product.k, &a, &b, &c,
                                    product.allows_tf32, product.bias, product.addend, product.workspace);
  }

  Offset<fb::View> encode(const View& view) {
    const auto shape = out_.CreateVector(view.shape);
    return fb::CreateView(out_, view.offset, shape, out_.CreateVector(view.strides));
  }

  Offset<fb::LibraryConvolution> encode(const LibraryConvolution& convolution) {
    const auto image = encode(convolution.image);
    const auto weight = encode(convolution.weight);
    const auto output = encode(convolution.output);
    const auto stride = out_.CreateVector(convolution.stride);
    const auto dilation = out_.CreateVector(convolution.dilation);
    const auto before = out_.CreateVector(convolution.padding_before);
    const auto after = out_.CreateVector(convolution.padding_after);
    return fb::CreateLibraryConvolution(out_, code(convolution.result), image, weight, output, stride,
                                        dilation, before, after, convolution.allows_tf32);
  }

  Offset<fb::KernelStep> encode(const KernelStep& step) {
    return fb::CreateKernelStep(out_, step.kernel, out_.CreateVector(step.arguments));
  }

  Offset<fb::LibraryRoute> encode(const LibraryRoute& route) {
    Offset<fb::LibraryProduct> product;
    Offset<fb::LibraryConvolution> convolution;
    std::visit(Overloaded{[&](const LibraryProduct& own) { product = encode(own); },
                          [&](const LibraryConvolution& own) { convolution = encode(own); }},
               route.operation);
    const auto arguments = out_.CreateVector(route.arguments);
    const auto finish = route.finish ? encode(*route.finish) : Offset<fb::KernelStep>();
    return fb::CreateLibraryRoute(out_, product, convolution, arguments, finish, route.is_preferred);
  }

  Offset<fb::TunedCall> encode(const TunedCall& call) {
    const auto kernels = encode(call.kernels);
    const auto library = call.library ? encode(*call.library) : Offset<fb::LibraryRoute>();
    return fb::CreateTunedCall(out_, kernels, library, call.factors[0], call.factors[1], call.terms,
                               call.parts);
  }

  Offset<fb::Pin> encode(const Pin& pin) { return fb::CreatePin(out_, pin.key, encode(pin.way)); }

  Offset<fb::Launch> encode(const Launch& launch) {
    std::vector<fb::Argument> list;
    list.reserve(launch.arguments.size());
    for (const Argument& argument : launch.arguments)
      list.emplace_back(argument.buffer, code(argument.access), argument.begin, argument.end,
                        argument.version);
    const auto arguments = out_.CreateVectorOfStructs(list);
    int64_t kernel = kNoKernel;
    Offset<fb::TunedCall> tuned;
    std::optional<fb::Collective> collective;
    flatbuffers::Optional<bool> copies_to_host;
    std::visit(Overloaded{[&](const KernelCall& call) { kernel = call.kernel; },
                          [&](const TunedCall& call) { tuned = encode(call); },
                          [&](const Copy& copy) { copies_to_host = copy.is_to_host; },
                          [&](const Collective& own) {
                            collective.emplace(code(own.kind), code(own.combiner), code(own.dtype), own.count,
                                               own.root);
                          }},
               launch.action);
    const auto waits = out_.CreateVector(launch.waits);
    return fb::CreateLaunch(out_, kernel, arguments, {}, launch.stream, launch.flops, encode(launch.origin),
                            launch.recomputed_flops, waits, collective ? &*collective : nullptr, tuned,
                            copies_to_host);
  }

  Offset<fb::Check> encode(const Check& check) {
    const auto subject = encode(check.subject);
    const auto shape = out_.CreateVector(check.shape);
    flatbuffers::Optional<uint8_t> shows;
    if (check.shows) shows = static_cast<uint8_t>(*check.shows);
    return fb::CreateCheck(out_, subject, shape, check.limit, encode(check.origin), shows);
  }

  Offset<fb::Size> encode(const Size& size) { return fb::CreateSize(out_, encode(size.name), size.value); }

  Offset<fb::SizeRange> encode(const SizeRange& range) {
    return fb::CreateSizeRange(out_, range.input, range.least, range.most);
  }

  Offset<fb::VaryingAxis> encode(const VaryingAxis& each) {
    const auto length = out_.CreateVector(each.length.code());
    return fb::CreateVaryingAxis(out_, code(each.space), each.slot, each.axis, length);
  }

  Offset<fb::Pause> encode(const Pause& pause) {
    const auto name = encode(pause.name);
    return fb::CreatePause(out_, name, pause.launch, pause.output, pause.checks, encode(pause.origin));
  }

  Offset<fb::Variant> encode(const Variant& variant) {
    const auto inputs = encode(variant.inputs);
    const auto outputs = encode(variant.outputs);
    const auto buffers = encode(variant.buffers);
    const auto launches = encode(variant.launches);
    const auto checks = encode(variant.checks);
    std::vector<fb::Loop> list;
    list.reserve(variant.loops.size());
    for (const Loop& loop : variant.loops) list.emplace_back(loop.first, loop.end, loop.trips);
    const auto loops = out_.CreateVectorOfStructs(list);
    const auto pauses = encode(variant.pauses);
    const auto ranges = encode(variant.ranges);
    const auto varying_axes = encode(variant.varying_axes);
    return fb::CreateVariant(out_, inputs, outputs, buffers, launches, checks, variant.commit_point,
                             variant.live_bytes, encode(variant.sizes), loops, pauses,
                             variant.estimate.recomputing, variant.estimate.exchanging,
                             variant.estimate.copying, ranges, varying_axes);
  }

  Offset<fb::Entry> encode(const Entry& entry) {
    const auto name = encode(entry.name);
    return fb::CreateEntry(out_, name, encode(entry.variants));
  }

  flatbuffers::FlatBufferBuilder out_;
};

std::vector<std::byte> Encoder::finish(const Plan& plan) {
  const auto arch = encode(plan.arch);
  const auto features = encode(plan.cpu_features);
  const auto state = encode(plan.state);
  const auto kernels = encode(plan.kernels);
  const auto entries = encode(plan.entries);
  flatbuffers::Offset<flatbuffers::Vector<uint8_t>> cubin;
  if (!plan.cubin.empty())
    cubin = out_.CreateVector(reinterpret_cast<const uint8_t*>(plan.cubin.data()), plan.cubin.size());
  const auto pins = encode(plan.pins);
  out_.Finish(fb::CreatePlan(out_, code(plan.target), arch, features, plan.max_threads, plan.arena_bytes,
                             state, kernels, entries, plan.replicas, cubin, pins, plan.host_arena_bytes));
  const auto bytes = std::as_bytes(std::span(out_.GetBufferPointer(), out_.GetSize()));
  return {bytes.begin(), bytes.end()};
}

/// A class so that its overloads can call each other in any order.
struct Decoder {
  template <class T>
  static auto decode(const flatbuffers::Vector<T>* items) {
    std::vector<decltype(decode(items->Get(0)))> result;
    result.reserve(items->size());
    for (flatbuffers::uoffset_t i = 0; i < items->size(); ++i) {
      // The verifier aligns a vector only for its length, which is too little for numbers and structs.
      if constexpr (std::is_arithmetic_v<T> || std::is_pointer_v<T>) {
        std::remove_cv_t<std::remove_pointer_t<T>> item{};
        std::memcpy(static_cast<void*>(&item), items->Data() + i * sizeof item, sizeof item);
        if constexpr (std::is_pointer_v<T>) {
          result.push_back(decode(&item));
        } else {
          result.push_back(decode(item));
        }
      } else {
        result.push_back(decode(items->Get(i)));
      }
    }
    return result;
  }

  static int64_t decode(int64_t number) { return number; }
  static std::string decode(const flatbuffers::String* text) { return text->str(); }

  static Location decode(const fb::Location* in) {
    std::string file = decode(in->file());
    // Plans of version 1 hold their authors' folders, which no page or trace should repeat.
    if (file.starts_with('/')) file.erase(0, file.rfind('/') + 1);
    return {file, in->line(), decode(in->node())};
  }

  static Slot decode(const fb::Slot* in) {
    return {decode(in->name()), {DType{in->dtype()}, decode(in->shape())}, decode(in->strides())};
  }

  static StateSlot decode(const fb::StateSlot* in) {
    const Slot slot = decode(in->slot());
    const Initializer initializer{Initializer::Kind{in->initializer_kind()}, in->initializer_a(),
                                  in->initializer_b()};
    return {{slot.name, slot.type, StateRole{in->role()}, initializer, decode(in->whole_shape()),
             in->is_on_host()},
            slot.strides,
            {},
            in->aliases() != nullptr ? decode(in->aliases()) : std::vector<std::string>()};
  }

  static Buffer decode(const fb::Buffer* in) {
    return {decode(in->name()), Space{in->space()},   in->slot(),
            in->offset(),       in->bytes(),          in->first(),
            in->last(),         decode(in->origin()), {DType{in->dtype()}, decode(in->shape())},
            in->is_carried(),   in->after()};
  }

  static Argument decode(const fb::Argument* in) {
    return {in->buffer(), Access{in->access()}, in->begin(), in->end(), in->version()};
  }

  static Kernel decode(const fb::Kernel* in) {
    return {decode(in->name()), in->tiles(), in->scratch_bytes(), in->code_offset(), in->block_threads()};
  }

  static Matrix decode(const fb::Matrix* in) {
    return {in->offset(), in->batch_stride(), in->row_stride(), in->column_stride()};
  }

  static LibraryProduct decode(const fb::LibraryProduct* in) {
    return {in->batch(),     in->m(),           in->n(),    in->k(),      decode(in->a()), decode(in->b()),
            decode(in->c()), in->allows_tf32(), in->bias(), in->addend(), in->workspace()};
  }

  static View decode(const fb::View* in) {
    return {in->offset(), decode(in->shape()), decode(in->strides())};
  }

  static LibraryConvolution decode(const fb::LibraryConvolution* in) {
    return {LibraryConvolution::Result{in->result()},
            decode(in->image()),
            decode(in->weight()),
            decode(in->output()),
            decode(in->stride()),
            decode(in->dilation()),
            decode(in->padding_before()),
            decode(in->padding_after()),
            in->allows_tf32()};
  }

  static KernelStep decode(const fb::KernelStep* in) { return {in->kernel(), decode(in->arguments())}; }

  /// One with no operation gets an empty product, which the verifier refuses.
  static LibraryRoute decode(const fb::LibraryRoute* in) {
    LibraryRoute route{.arguments = decode(in->arguments()), .is_preferred = in->is_preferred()};
    if (in->product() != nullptr) route.operation = decode(in->product());
    if (in->convolution() != nullptr) route.operation = decode(in->convolution());
    if (in->finish() != nullptr) route.finish = decode(in->finish());
    return route;
  }

  static TunedCall decode(const fb::TunedCall* in) {
    return {decode(in->kernels()),
            in->library() != nullptr ? std::optional(decode(in->library())) : std::nullopt,
            {in->first_factor(), in->second_factor()},
            in->terms(),
            in->parts()};
  }

  /// In version 1, a product and its kernel both take all of the launch's arguments.
  static TunedCall with_product(const fb::Launch* in) {
    std::vector<int64_t> all(in->arguments()->size());
    std::iota(all.begin(), all.end(), 0);
    return {{{in->kernel(), all}}, LibraryRoute{decode(in->product()), all}, {0, 1}, in->product()->k()};
  }

  static Pin decode(const fb::Pin* in) { return {in->key(), decode(in->way())}; }

  static Collective decode(const fb::Collective* in) {
    return {Collective::Kind{in->kind()}, Collective::Combiner{in->combiner()}, DType{in->dtype()},
            in->count(), in->root()};
  }

  static Launch::Action action_of(const fb::Launch* in) {
    if (in->collective() != nullptr) return decode(in->collective());
    if (const auto is_to_host = in->copies_to_host()) return Copy{*is_to_host};
    if (in->tuned() != nullptr) return decode(in->tuned());
    if (in->product() != nullptr) return with_product(in);
    return KernelCall{in->kernel()};
  }

  static Launch decode(const fb::Launch* in) {
    return {action_of(in),        decode(in->arguments()), in->stream(),       in->flops(),
            decode(in->origin()), in->recomputed_flops(),  decode(in->waits())};
  }

  static Check decode(const fb::Check* in) {
    Check check{decode(in->subject()), decode(in->shape()), in->limit(), decode(in->origin())};
    if (const auto shows = in->shows()) check.shows = static_cast<DType>(*shows);
    return check;
  }

  static Size decode(const fb::Size* in) { return {decode(in->name()), in->value()}; }

  static SizeRange decode(const fb::SizeRange* in) { return {in->input(), in->least(), in->most()}; }

  static VaryingAxis decode(const fb::VaryingAxis* in) {
    return {Space{in->space()}, in->slot(), in->axis(), Formula::from_code(decode(in->length()))};
  }

  static Loop decode(const fb::Loop* in) { return {in->first(), in->end(), in->trips()}; }

  static Pause decode(const fb::Pause* in) {
    return {decode(in->name()), in->launch(), in->output(), in->checks(), decode(in->origin())};
  }

  static Variant decode(const fb::Variant* in) {
    return {decode(in->inputs()),
            decode(in->outputs()),
            decode(in->buffers()),
            decode(in->launches()),
            decode(in->checks()),
            in->commit_point(),
            in->live_bytes(),
            decode(in->sizes()),
            decode(in->loops()),
            in->pauses() != nullptr ? decode(in->pauses()) : std::vector<Pause>(),
            {in->recomputing_share(), in->exchanging_share(), in->copying_share()},
            in->ranges() != nullptr ? decode(in->ranges()) : std::vector<SizeRange>(),
            in->varying_axes() != nullptr ? decode(in->varying_axes()) : std::vector<VaryingAxis>()};
  }

  static Entry decode(const fb::Entry* in) { return {decode(in->name()), decode(in->variants())}; }

  static Plan decode(const fb::Plan* in) {
    std::span<const std::byte> cubin;
    if (in->cubin() != nullptr) cubin = std::as_bytes(std::span(in->cubin()->data(), in->cubin()->size()));
    return {Target{in->target()},
            decode(in->arch()),
            decode(in->cpu_features()),
            in->max_threads(),
            in->arena_bytes(),
            decode(in->state()),
            decode(in->kernels()),
            decode(in->entries()),
            {},
            {},
            in->replicas(),
            {cubin.begin(), cubin.end()},
            in->pins() != nullptr ? decode(in->pins()) : std::vector<Pin>(),
            in->host_arena_bytes()};
  }
};

}  // namespace

std::vector<std::byte> encode_tables(const Plan& plan) { return Encoder().finish(plan); }

std::optional<Plan> decode_tables(std::span<const std::byte> bytes) {
  constexpr flatbuffers::uoffset_t kMaxDepth = 64;
  if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE) return std::nullopt;
  // Fields are read in place, so the tables need an alignment that the caller's bytes may lack.
  const std::vector<std::byte> aligned(bytes.begin(), bytes.end());
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(aligned.data()), aligned.size(), kMaxDepth,
                                 /*max_tables=*/aligned.size());
  if (!fb::VerifyPlanBuffer(verifier)) return std::nullopt;
  return Decoder::decode(fb::GetPlan(aligned.data()));
}

}  // namespace gradplan::plan
