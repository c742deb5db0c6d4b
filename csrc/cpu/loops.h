// The inner loops, compiled once per instruction set. The including file defines FR_ISA, the namespace that keeps
// each copy apart, and in it kName and kRegisterBytes.
#pragma once

#include "channel_loops.h"
#include "copy_loops.h"
#include "math.h"
#include "memory.h"
#include "norm_loops.h"

namespace fused_residual::cpu::FR_ISA {

// Rounding to bfloat16 with no masks to help lengthens a formula's chain of dependent instructions. Done a batch late,
// it waits for nothing.
template <class T>
inline constexpr bool kStoresLate = std::is_same_v<T, c10::BFloat16> && kRegisterBytes < 64;

template <class StepT, class T>
void elementwise_loop(const ElementwiseJob& job, const Arrays& given, int64_t count) {
  using S = Wide<T>;
  using V = Batch<S, kParts>;
  // Local copies, which the stores below cannot be suspected of changing.
  const Constants<S> constants = job.constants<S>();
  const Arrays arrays = given;
  Source<V, T> sources[StepT::kInputs];
  FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) sources[k].open(arrays.inputs[k]);
  const auto store = [&](const Element<V>& e, int64_t index) __attribute__((always_inline)) {
    if constexpr (StepT::kCodes == Codes::kWriteBits) e.bit.store(arrays.codes + index / 8);
    if constexpr (StepT::kCodes == Codes::kWriteBytes) e.byte.store(arrays.codes + index);
    FR_UNROLL for (int k = 0; k < StepT::kOutputs - StepT::kCopiesInput; ++k) {
      if (arrays.outputs[k]) store_batch(e.out[k], static_cast<T*>(arrays.outputs[k]) + index, arrays.streamed[k]);
    }
  };
  Element<V> previous;
  for (int64_t index = 0; index < count; index += V::kLanes) {
    // The copy goes first. After the loads, it would make them early, and their values would spill.
    if constexpr (StepT::kCopiesInput) {
      constexpr int kLast = StepT::kOutputs - 1;
      if (T* copy = static_cast<T*>(arrays.outputs[kLast])) {
        copy_batch<V>(static_cast<const T*>(arrays.inputs[0]) + index, copy + index, arrays.streamed[kLast]);
      }
    }
    Element<V> e;
    FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) e.in[k] = sources[k][index];
    if constexpr (StepT::kCodes == Codes::kReadBits) e.bit = V::Condition::load(arrays.codes + index / 8);
    if constexpr (StepT::kCodes == Codes::kReadBytes) e.byte = V::load(arrays.codes + index);
    StepT::apply(e, constants);
    if constexpr (kStoresLate<T>) {
      if (index > 0) store(previous, index - V::kLanes);
      previous = e;
    } else {
      store(e, index);
    }
  }
  if (kStoresLate<T> && count > 0) store(previous, count - V::kLanes);
}

static ElementwiseKernel find_elementwise(const ElementwiseJob& job) {
  return visit_step(job.step, job.activation, [&](auto step) {
    return visit_dtype(job.dtype, [](auto t) { return &elementwise_loop<decltype(step), decltype(t)>; });
  });
}

const Kernels kKernels{kName,        kRegisterBytes,  find_elementwise,      find_copy, find_norm, add_partials,
                       add_partials, finish_channels, use_running_statistics};

}  // namespace fused_residual::cpu::FR_ISA
