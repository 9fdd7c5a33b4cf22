/* The C API of gradplan's runtime: load a compiled plan, and run its steps. docs/c-api.md is the guide.
 *
 * Errors. A function that can fail returns a gp_status, and gp_last_error() says why. It then sets any handle
 * that it would have given to NULL. No exception crosses this API, and a NULL argument is an error, not a
 * crash.
 *
 * Ownership. You destroy each handle that you are given. An instance keeps its plan alive, so the order is
 * free. Strings and arrays that a plan gives live until you destroy that plan. Only gp_options' pointers are
 * borrowed beyond a call.
 *
 * Threads. Any number of threads may use one plan. One thread at a time may use an instance, and separate
 * instances share nothing that changes. A child of fork() may use and destroy its copy of a CPU instance
 * that was not in a call, and runs it on one thread. It must leave CUDA instances alone.
 */
#ifndef GRADPLAN_H
#define GRADPLAN_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gp_status {
  GP_OK = 0,
  GP_REFUSED = 1,    /* A bad argument, name, file or plan, or a plan that this machine cannot run. */
  GP_DATA_ERROR = 2, /* A bad index or label, or a checked NaN. No state has changed, and you can go on. */
  GP_OUT_OF_MEMORY = 3,
  GP_INTERNAL_ERROR = 4 /* A bug in gradplan. */
} gp_status;

/* The calling thread's latest failure, valid until its next one. Never NULL. */
const char* gp_last_error(void);

/* Plans. A plan holds machine code: trust it as you would a shared library. */

typedef struct gp_plan gp_plan;

gp_status gp_plan_load(const char* path, gp_plan** out_plan);
/* Copies what it needs of `bytes`. */
gp_status gp_plan_from_memory(const void* bytes, size_t size, gp_plan** out_plan);
/* Takes NULL too. */
void gp_plan_destroy(gp_plan* plan);

/* Each of these is 0 for NULL. */
size_t gp_plan_peak_bytes(const gp_plan* plan);
size_t gp_plan_arena_bytes(const gp_plan* plan);
size_t gp_plan_arena_alignment(const gp_plan* plan);
size_t gp_plan_entry_count(const gp_plan* plan);
size_t gp_plan_replicas(const gp_plan* plan);

/* NULL past the last entry. */
const char* gp_plan_entry_name(const gp_plan* plan, size_t entry);
gp_status gp_plan_find_entry(const gp_plan* plan, const char* name, size_t* out_entry);
/* An entry has a variant for each set of shapes that it was compiled with. 0 past the last entry. */
size_t gp_plan_variant_count(const gp_plan* plan, size_t entry);

typedef struct gp_tensor_info {
  const char* name;
  const char* dtype; /* "f32", "f64", "i64", "i32", "u8" or "bool" */
  size_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements, for memory that you pass to a step or bind. */
  size_t bytes;           /* Of its elements, with no gaps. */
} gp_tensor_info;

/* Each describes one tensor, in call order, and is NULL past the last. */
const gp_tensor_info* gp_plan_input(const gp_plan* plan, size_t entry, size_t variant, size_t index);
const gp_tensor_info* gp_plan_output(const gp_plan* plan, size_t entry, size_t variant, size_t index);
const gp_tensor_info* gp_plan_state(const gp_plan* plan, size_t index);

/* A variant may serve ranges of sizes. Each size is an input of its name, which takes one int64_t. The
 * tensors are described at the most of every size. In a call, those that vary have their true shapes, and are
 * row-major. */
typedef struct gp_range {
  size_t input;
  int64_t least;
  int64_t most;
} gp_range;

/* NULL past the last. */
const gp_range* gp_plan_range(const gp_plan* plan, size_t entry, size_t variant, size_t index);
/* Each writes a tensor's `rank` lengths for these sizes, of which there is one for each range. */
gp_status gp_plan_input_shape(const gp_plan* plan, size_t entry, size_t variant, size_t index,
                              const int64_t* sizes, int64_t* out_shape);
gp_status gp_plan_output_shape(const gp_plan* plan, size_t entry, size_t variant, size_t index,
                               const int64_t* sizes, int64_t* out_shape);

/* Replicas: processes that train one model together, through a transport that you supply. */

typedef enum gp_collective {
  GP_ALL_REDUCE = 0,    /* Combines `count` elements in place. Every replica must get the same bits. */
  GP_BROADCAST = 1,     /* Copies those of the replica `root`, in place. */
  GP_ALL_GATHER = 2,    /* The target gets `count` elements from each replica, in order. */
  GP_REDUCE_SCATTER = 3 /* The source has `count` elements for each replica, and the target gets their sum. */
} gp_collective;

typedef enum gp_combiner { GP_SUM = 0, GP_MAX = 1, GP_MIN = 2 } gp_combiner;

typedef struct gp_exchange {
  gp_collective collective;
  gp_combiner combiner;
  const char* dtype; /* "f32", "f64", "i64", "i32" or "u8" */
  size_t count;
  size_t root;
  const void* source; /* Host memory. A CUDA plan uses the transport only to set up NCCL. */
  void* target;
} gp_exchange;

/* One exchange runs at a time. The callbacks return 0, or anything else if contact is lost. */
typedef struct gp_replicas {
  void* context;
  size_t rank;
  size_t count;
  /* Need not wait for the exchange, which is valid until it has finished. */
  int (*start)(void* context, const gp_exchange* exchange);
  /* Sets `*out_done` if it has. It is called until then, and may wait only if `may_block`. */
  int (*finish)(void* context, int may_block, int* out_done);
} gp_replicas;

/* Instances: a plan with its state, its arena and its threads. */

typedef struct gp_instance gp_instance;

typedef struct gp_binding {
  const char* name;
  void* address;
} gp_binding;

/* Set `size` to sizeof(gp_options). Zero is the default of every other field. */
typedef struct gp_options {
  size_t size;
  uint64_t seed;  /* For first values and random numbers. */
  size_t threads; /* The default is the available cores. The plan's limit caps it. */
  /* Your own memory, on the plan's device, borrowed until the instance is destroyed. Bound state keeps its
   * contents, and is updated in place. */
  void* arena;
  const gp_binding* state;
  size_t state_count;
  /* For a plan with several replicas. All must give it the same first state, and make the same calls. */
  const gp_replicas* replicas;
} gp_options;

/* `options` may be NULL. */
gp_status gp_instance_create(const gp_plan* plan, const gp_options* options, gp_instance** out_instance);
/* Takes NULL too. */
void gp_instance_destroy(gp_instance* instance);

/* Runs one step, and waits for it. The pointers are host memory, one for each input and output. Outputs must
 * overlap nothing. */
gp_status gp_instance_run(gp_instance* instance, size_t entry, size_t variant, const void* const* inputs,
                          size_t input_count, void* const* outputs, size_t output_count);

/* The elements are row-major, and `bytes` must be the state's size. Of sharded state, gp_plan_state describes
 * one replica's part, but these take the whole, and all replicas must read it together. */
gp_status gp_instance_read_state(gp_instance* instance, const char* name, void* elements, size_t bytes);
gp_status gp_instance_write_state(gp_instance* instance, const char* name, const void* elements,
                                  size_t bytes);

/* For state with one element, of any type, such as the hyperparameter "lr". */
gp_status gp_instance_get(gp_instance* instance, const char* name, double* out_value);
gp_status gp_instance_set(gp_instance* instance, const char* name, double value);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
