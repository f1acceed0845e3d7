/* normkit's C interface. cbindgen generates this file from the crate normkit-c. */

#ifndef NORMKIT_H
#define NORMKIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <dlpack/dlpack.h>

// How a call ended. After any status but the first, `normkit_error` has a message.
typedef enum NormkitStatus {
  // It ran.
  NORMKIT_STATUS_OK,
  // An argument is wrong. Nothing was changed.
  NORMKIT_STATUS_INVALID,
  // The call is sound, but the engine cannot run it as it is. Nothing was changed.
  NORMKIT_STATUS_UNSUPPORTED,
  // Scratch memory could not be had. No input or state was changed.
  NORMKIT_STATUS_OUT_OF_MEMORY,
  // A fault in normkit. The outputs and the state may hold anything.
  NORMKIT_STATUS_INTERNAL,
} NormkitStatus;

// Which values share a statistic.
typedef enum NormkitKind {
  // Those of a channel.
  NORMKIT_KIND_BATCH,
  // Those of a sample and a channel.
  NORMKIT_KIND_INSTANCE,
  // Those of a sample and one of `groups` sets of channels.
  NORMKIT_KIND_GROUP,
  // Those in a run of the last `axes` axes. Without `remove_mean` it is RMSNorm.
  NORMKIT_KIND_LAYER,
  // The channels of a position: layer or RMS norm over `channel_axis`.
  NORMKIT_KIND_CHANNEL,
  // None: "weight" and "bias" are a trained BatchNorm's scale and offset.
  NORMKIT_KIND_FOLDED,
  // DataNorm: each channel has a summary of earlier batches.
  NORMKIT_KIND_DATA,
} NormkitKind;

// What a forward pass does to the state among its operands.
typedef enum NormkitUpdate {
  // It normalises by the running statistics or the summary, if it is given any.
  NORMKIT_UPDATE_NOTHING,
  // It normalises by its input, and `momentum` is the batch's weight in the running statistics.
  NORMKIT_UPDATE_WEIGH_NEW,
  // Likewise, but `momentum` is the weight of the old value.
  NORMKIT_UPDATE_WEIGH_OLD,
  // Likewise, but they average the batches that "num_batches_tracked" counts.
  NORMKIT_UPDATE_AVERAGE,
  // It normalises by DataNorm's summary, which then absorbs the batch. `momentum` is the decay.
  NORMKIT_UPDATE_SUMMARY,
} NormkitUpdate;

// Scratch memory and threads. It runs one call at a time.
typedef struct NormkitEngine NormkitEngine;

// What a forward pass leaves for its backward pass. It refers to no tensor.
typedef struct NormkitSaved NormkitSaved;

// A thread pool. Results have the same bits for any pool and any number of threads.
typedef struct NormkitThreads {
  // How many jobs can run at once.
  size_t count;
  // Calls `job(context, index)` for each index below `jobs`, and returns when all have finished.
  // They never wait for each other, so they may run in any order and on any threads. It must not
  // throw.
  void (*run)(void *pool, size_t jobs, void (*job)(void *context, size_t index), void *context);
  // Passed to `run`.
  void *pool;
} NormkitThreads;

// What a call computes. Start from `normkit_spec`. A setting that the kind or the activation has no
// use for must keep its default.
typedef struct NormkitSpec {
  // A `NormkitKind`.
  int32_t kind;
  // The axis of the channels, from the end if negative. The default is 1.
  int32_t channel_axis;
  // How many axes layer norm normalises over. The default is 1.
  size_t axes;
  // How many groups GroupNorm has. The default is 1.
  size_t groups;
  // The size of DataNorm's slots, or by default 0 for none.
  size_t slot_dim;
  // Added to the variance. The default is 1e-5, or 1e-4 for DataNorm.
  double eps;
  // Added to the weight of layer and RMS norm. The default is 0.
  double weight_offset;
  // A name such as "relu", "silu" or "gelu_tanh", or by default null for none.
  const char *activation;
  // The setting of "leaky_relu", "clamped_relu" or "elu", or the slope of "hardsigmoid". By
  // default it is NaN, which stands for PyTorch's.
  double alpha;
  // The offset of "hardsigmoid", likewise.
  double beta;
  // The deviation of sparse BatchNorm's noise. The default is 0.
  double noise;
  // Decides that noise.
  uint64_t seed;
  // From 0 to 1. The default is 0.1, or 0.9999999 for DataNorm.
  double momentum;
  // A `NormkitUpdate`. The default is nothing.
  int32_t update;
  // Whether the running variance is the biased one, as in ONNX and Keras. The default is false.
  bool tracks_biased;
  // The default is true.
  bool remove_mean;
  // Whether it normalises by the unbiased variance. The default is false.
  bool unbiased;
  // Whether RMSNorm divides by `max(sqrt(v), eps)`. The default is false.
  bool eps_is_floor;
  // Whether channel `c` is in group `c % groups`. The default is false.
  bool strided_groups;
  // Whether a DataNorm increment counts the batch as one. The default is false.
  bool per_step;
} NormkitSpec;

// A tensor and its part in a call.
typedef struct NormkitOperand {
  // Such as "x", "weight" or "y".
  const char *name;
  // If it is null, the operand is absent.
  const DLTensor *tensor;
} NormkitOperand;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes an engine. Without `threads`, it runs on the calling thread.
//
// # Safety
//
// The pool must outlive the engine.
struct NormkitEngine *normkit_engine_new(const struct NormkitThreads *threads);

// Frees an engine, unless it is null.
void normkit_engine_free(struct NormkitEngine *engine);

// Makes an empty record, which any number of forward passes can fill in turn.
struct NormkitSaved *normkit_saved_new(void);

// Frees a record, unless it is null.
void normkit_saved_free(struct NormkitSaved *saved);

// Runs a forward pass, and fills `saved` unless that is null.
//
// # Safety
//
// `operands` has `count` entries. Their tensors describe valid memory that nothing else uses.
enum NormkitStatus normkit_forward(struct NormkitEngine *engine,
                                   const struct NormkitSpec *spec,
                                   const struct NormkitOperand *operands,
                                   size_t count,
                                   struct NormkitSaved *saved);

// Runs the backward pass of the forward pass that filled `saved`, for the gradients named.
//
// # Safety
//
// As for `normkit_forward`.
enum NormkitStatus normkit_backward(struct NormkitEngine *engine,
                                    const struct NormkitSaved *saved,
                                    const struct NormkitOperand *operands,
                                    size_t count);

// The default settings for a `NormkitKind`.
struct NormkitSpec normkit_spec(int32_t kind);

// The message of the latest call on this thread that failed. It lasts until another one does.
const char *normkit_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NORMKIT_H */
