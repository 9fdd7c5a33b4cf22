#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "support/error.h"
#include "support/formula.h"
#include "support/shared_bytes.h"
#include "support/state.h"
#include "support/tensor_type.h"

/// A compiled plan as plain data: what the compiler hands to the runtime. docs/plan-format.md describes the
/// file.
namespace gradplan::plan {

enum class Target : uint8_t { cpu, cuda };

constexpr const char* target_name(Target target) { return target == Target::cuda ? "cuda" : "cpu"; }

/// The arena, each buffer in it and each thread's scratch start at a multiple of this.
constexpr int64_t alignment(Target target) { return target == Target::cuda ? 256 : 64; }
/// Each constant starts at a multiple of this, which serves every target.
constexpr int64_t kMaxAlignment = 256;

/// An input or output, bound at call time to a pointer aligned to its element, or on CUDA to 16 bytes.
struct Slot {
  std::string name;
  TensorType type;
  std::vector<int64_t> strides;  ///< In elements.

  bool operator==(const Slot&) const = default;
};

struct StateSlot {
  StateVariable variable;
  std::vector<int64_t> strides;  ///< In elements.
  /// If not empty, the first value in row-major order, in place of the variable's initializer.
  SharedBytes initial;
  std::vector<std::string> aliases;  ///< The other names that a tied tensor has in PyTorch's `state_dict`.

  bool operator==(const StateSlot&) const = default;
};

/// `host` is the host arena, in which each of a variant's buffers has bytes of its own.
enum class Space : uint8_t { state, input, output, constant, arena, status, host };

/// Memory that launches touch.
struct Buffer {
  std::string name;
  Space space = Space::arena;
  /// For state, inputs and outputs: which one. For a status: the number of its pause, or 0 at the commit
  /// point.
  int64_t slot = 0;
  int64_t offset = 0;  ///< For the arenas and the constants: where, in bytes.
  int64_t bytes = 0;
  int64_t first = 0;  ///< The first and last launch that touch it. Outside them, its arena bytes are free.
  int64_t last = 0;
  Location origin;
  TensorType type;          ///< For messages.
  bool is_carried = false;  ///< A loop passes a value in it from one trip to the next.
  int64_t after = 0;        ///< For state and inputs: the pause before which it may not exist, or 0.

  bool operator==(const Buffer&) const = default;
};

/// What a launch does to a buffer. One that reads back only what it has written itself just writes.
enum class Access : uint8_t { read, write, read_write };

struct Argument {
  int64_t buffer = 0;
  Access access = Access::read;
  int64_t begin = 0;  ///< The launch touches none of the buffer's bytes before `begin`, or from `end` on.
  int64_t end = 0;
  int64_t version = 0;  ///< The value meant: the one left by this many of the launches that write the buffer.

  bool operator==(const Argument&) const = default;
};

/// A CPU kernel. It runs the tiles [first_tile, end_tile), which are independent of all other tiles.
using CpuKernelFunction = void (*)(void* const* arguments, void* scratch, int64_t first_tile,
                                   int64_t end_tile);

/// Generated code. On CUDA a tile is a block, and the parameters are one device pointer per argument.
struct Kernel {
  std::string name;
  int64_t tiles = 1;
  int64_t scratch_bytes = 0;  ///< CPU: per thread. CUDA: dynamic shared memory.
  int64_t code_offset = 0;    ///< CPU: the function's place in Plan::code.
  int64_t block_threads = 0;  ///< CUDA.

  bool operator==(const Kernel&) const = default;
};

/// One operand of a library product. Its element (batch, row, column) is at
/// offset + batch * batch_stride + row * row_stride + column * column_stride, in elements, within its buffer.
/// One of row_stride and column_stride is 1, and the other is at least that axis's size.
struct Matrix {
  int64_t offset = 0;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  bool operator==(const Matrix&) const = default;
};

/// c[batch,m,n] = a[batch,m,k] x b[batch,k,n] + bias[n] + addend[batch,m,n], summed in f32. The call's
/// arguments 0, 1 and 2 are a, b and c. a and b are both f32, bf16 or f16, and c is f32 or of their type. c's
/// column_stride is 1.
struct LibraryProduct {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix a;
  Matrix b;
  Matrix c;
  bool allows_tf32 = false;
  // These are the numbers of arguments, or -1 for none.
  int64_t bias = -1;       ///< Dense, and of c's type.
  int64_t addend = -1;     ///< Laid out as c, which it may be.
  int64_t workspace = -1;  ///< For the library to write as it likes.

  bool operator==(const LibraryProduct&) const = default;
};

/// A tensor within a buffer. The offset and the strides count elements.
struct View {
  int64_t offset = 0;
  Shape shape;
  std::vector<int64_t> strides;

  bool operator==(const View&) const = default;
};

/// output[n,k,...] = the correlation of image[n,c,...] with weight[k,c/groups,...], or one of its gradients,
/// summed in f32. It has two or three spatial axes. The call's arguments 0 and 1 are the two tensors that it
/// reads, in the order of their fields, 2 is the one that it writes, and 3 is its workspace. All three
/// tensors have one type: f32, bf16 or f16.
struct LibraryConvolution {
  enum class Result : uint8_t { image, weight, output };

  Result result = Result::output;
  View image;
  View weight;
  View output;
  std::vector<int64_t> stride;
  std::vector<int64_t> dilation;
  std::vector<int64_t> padding_before;
  std::vector<int64_t> padding_after;
  bool allows_tf32 = false;

  /// In the order of the call's arguments.
  std::array<const View*, 3> views() const {
    if (result == Result::image) return {&weight, &output, &image};
    if (result == Result::weight) return {&image, &output, &weight};
    return {&image, &weight, &output};
  }
  bool operator==(const LibraryConvolution&) const = default;
};

using LibraryOperation = std::variant<LibraryProduct, LibraryConvolution>;

/// An exchange among all the replicas. Each gets the same bits from an `all_reduce`.
struct Collective {
  /// The first two work in place on a *bucket*: their arguments, which follow each other in the arena with no
  /// gaps but for alignment. The others read argument 0 and write argument 1, and the larger of the two has a
  /// part for each replica.
  enum class Kind : uint8_t { all_reduce, broadcast, all_gather, reduce_scatter };
  enum class Combiner : uint8_t { sum, max, min };

  Kind kind = Kind::all_reduce;
  Combiner combiner = Combiner::sum;
  DType dtype = DType::u8;
  int64_t count = 0;  ///< The elements of the bucket with its gaps, or of one part.
  int64_t root = 0;   ///< The replica that a broadcast comes from.

  bool is_in_place() const { return kind == Kind::all_reduce || kind == Kind::broadcast; }
  bool operator==(const Collective&) const = default;
};

/// Copies all of argument 0 to argument 1. One of them is in host memory, which no other launch may touch.
struct Copy {
  bool is_to_host = false;

  bool operator==(const Copy&) const = default;
};

/// Runs generated code.
struct KernelCall {
  int64_t kernel = 0;  ///< Its place in Plan::kernels.

  bool operator==(const KernelCall&) const = default;
};

/// A kernel that takes some of its launch's arguments.
struct KernelStep {
  int64_t kernel = 0;
  std::vector<int64_t> arguments;  ///< For each parameter, its place among the launch's.

  bool operator==(const KernelStep&) const = default;
};

/// A call of cuBLASLt or cuDNN, and then perhaps a kernel that does what the library cannot.
struct LibraryRoute {
  LibraryOperation operation;
  std::vector<int64_t> arguments;  ///< For each of the call's, its place among the launch's.
  std::optional<KernelStep> finish;
  bool is_preferred = true;  ///< The compiler expects it to beat the kernels.

  bool operator==(const LibraryRoute&) const = default;
};

/// A heavy product or convolution, which can be done in several ways. The runtime chooses one on the GPU.
struct TunedCall {
  /// Each does all of it. The first is the fallback, against which every other way is checked.
  std::vector<KernelStep> kernels;
  std::optional<LibraryRoute> library;
  std::array<int64_t, 2> factors{0, 1};  ///< The arguments that are multiplied.
  int64_t terms = 1;                     ///< In each sum.
  /// What it writes is this many equal slices, of which the ways agree only on the sum.
  int64_t parts = 1;

  bool operator==(const TunedCall&) const = default;
};

struct Launch {
  /// Code that must handle every kind visits this with no catch-all, so that a new kind is not forgotten.
  using Action = std::variant<KernelCall, TunedCall, Collective, Copy>;

  Action action;
  std::vector<Argument> arguments;
  int64_t stream = 0;
  int64_t flops = 0;
  Location origin;
  int64_t recomputed_flops = 0;  ///< The part of `flops` that repeats earlier work to save memory.
  std::vector<int64_t> waits;    ///< Earlier launches on other streams that must end before it starts.

  /// Null for a launch of another kind.
  const Collective* collective() const { return std::get_if<Collective>(&action); }
  const Copy* copy() const { return std::get_if<Copy>(&action); }
  bool operator==(const Launch&) const = default;
};

/// The launches from `first` up to `end` run `trips` times. A trip starts when the one before has ended on
/// every stream. Two loops are nested or apart.
struct Loop {
  int64_t first = 0;
  int64_t end = 0;
  int64_t trips = 0;

  bool operator==(const Loop&) const = default;
};

/// A check that the elements of a tensor are in range, are finite, or meet some other condition.
struct Check {
  std::string subject;  ///< What an element is to the user, such as "label".
  Shape shape;
  /// Valid integers are 0 to limit - 1. Otherwise it is 0, and for finite floats see NonFinite.
  int64_t limit = 0;
  Location origin;
  /// For another condition, the type of the status's value. `subject` is then the whole message, as
  /// describe_failed_condition() takes it.
  std::optional<DType> shows;

  bool operator==(const Check&) const = default;
};

/// A buffer in Space::status. A variant with checks writes all of it on every call. If `check` is not zero,
/// the call has left all state as it was, and its outputs mean nothing.
struct Status {
  int64_t check = 0;  ///< 1 + the index of the first check that failed.
  /// The first bad element, in row-major order. In a variant with a collective, that times Plan::replicas,
  /// plus the first replica that has one.
  int64_t position = 0;
  int64_t value = 0;
};

/// A place between two launches, outside any loop, where a run can stop. Pauses count from 1. No state is
/// written before the last one, so a run that has stopped may be resumed or abandoned.
struct Pause {
  std::string name;
  int64_t launch = 0;             ///< The first one after it.
  std::optional<int64_t> output;  ///< The slot that is final here, for the host to read.
  /// How many of the variant's checks, from the first, are reported here. If any are, the pause has a status,
  /// which is this replica's own.
  int64_t checks = 0;
  Location origin;

  bool operator==(const Pause&) const = default;
};

/// One of the model's named sizes, as `--size` sets it.
struct Size {
  std::string name;
  int64_t value = 0;

  bool operator==(const Size&) const = default;
};

/// What the compiler's model expects a step to spend, as shares of its time. For reports only.
struct Estimate {
  double recomputing = 0;
  double exchanging = 0;  ///< This and the next count only what no other work hides.
  double copying = 0;

  bool operator==(const Estimate&) const = default;
};

/// A size that each call gives anew, as an i64 scalar input of its name.
struct SizeRange {
  int64_t input = 0;
  int64_t least = 1;
  int64_t most = 1;  ///< The slots' shapes are those for this.

  bool operator==(const SizeRange&) const = default;
};

/// An axis of an input or an output whose length follows from such sizes. Kernels find its elements at its
/// start, and the rest of it may hold anything.
struct VaryingAxis {
  Space space = Space::input;
  int64_t slot = 0;
  int64_t axis = 0;
  Formula length;

  bool operator==(const VaryingAxis&) const = default;
};

/// An entry compiled for one set of shapes.
struct Variant {
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;  ///< In order.
  std::vector<Check> checks;
  int64_t commit_point = 0;  ///< The status is final before this launch, and no earlier one writes state.
  int64_t live_bytes = 0;
  std::vector<Size> sizes;    ///< What it was compiled with, for messages. May be empty.
  std::vector<Loop> loops;    ///< By their first launch, and an outer loop before an inner one.
  std::vector<Pause> pauses;  ///< In order, and none after the commit point.
  Estimate estimate;
  std::vector<SizeRange> ranges;
  std::vector<VaryingAxis> varying_axes;

  bool operator==(const Variant&) const = default;
};

struct Entry {
  std::string name;
  std::vector<Variant> variants;  ///< The first has the main shapes.

  bool operator==(const Entry&) const = default;
};

/// Which way of a TunedCall to take.
struct Pin {
  uint64_t key = 0;  ///< Stands for the call's code, a kind of GPU, and the version of its library.
  std::string way;

  bool operator==(const Pin&) const = default;
};

struct Plan {
  Target target = Target::cpu;
  std::string arch;  ///< "x86-64-v3", "x86-64-v4", "sm_80"...
  /// Instruction sets that the code needs: "avx2", "fma", "avx512f"...
  std::vector<std::string> cpu_features;
  int64_t max_threads = 1;  ///< CPU: how many threads have scratch.
  int64_t arena_bytes = 0;
  std::vector<StateSlot> state;
  std::vector<Kernel> kernels;
  std::vector<Entry> entries;
  std::vector<std::byte> constants;
  std::vector<std::byte> code;   ///< CPU: position-independent machine code. CUDA: PTX text, with no NUL.
  int64_t replicas = 1;          ///< How many processes run each variant that has a collective.
  std::vector<std::byte> cubin;  ///< CUDA: what ptxas made of `code` for `arch`, or nothing.
  std::vector<Pin> pins;
  int64_t host_arena_bytes = 0;

  bool operator==(const Plan&) const = default;
};

}  // namespace gradplan::plan
