// The inner loops, compiled once per instruction set. The including file defines FR_ISA, the namespace that keeps
// each copy apart, and in it kName and kRegisterBytes.
#pragma once

#include "math.h"
#include "memory.h"
#include "norm_loops.h"

namespace fused_residual::cpu::FR_ISA {

template <class StepT, class T>
void elementwise_loop(const ElementwiseJob& job, const Arrays& given, int64_t count) {
  using S = Wide<T>;
  using V = Batch<S, kParts>;
  // Local copies, which the stores below cannot be suspected of changing.
  const Constants<S> constants = job.constants<S>();
  const Arrays arrays = given;
  Source<V, T> sources[StepT::kInputs];
  FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) sources[k].open(arrays.inputs[k]);
  for (int64_t index = 0; index < count; index += V::kLanes) {
    Element<V> e;
    FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) e.in[k] = sources[k][index];
    if constexpr (StepT::kCopiesInput) {
      constexpr int kLast = StepT::kOutputs - 1;
      if (T* copy = static_cast<T*>(arrays.outputs[kLast])) {
        copy_batch<V>(static_cast<const T*>(arrays.inputs[0]) + index, copy + index, arrays.streamed[kLast]);
      }
    }
    if constexpr (StepT::kCodes == Codes::kReadBits) e.bit = V::Condition::load(arrays.codes + index / 8);
    if constexpr (StepT::kCodes == Codes::kReadBytes) e.byte = V::load(arrays.codes + index);
    StepT::apply(e, constants);
    if constexpr (StepT::kCodes == Codes::kWriteBits) e.bit.store(arrays.codes + index / 8);
    if constexpr (StepT::kCodes == Codes::kWriteBytes) e.byte.store(arrays.codes + index);
    FR_UNROLL for (int k = 0; k < StepT::kOutputs - StepT::kCopiesInput; ++k) {
      if (arrays.outputs[k]) store_batch(e.out[k], static_cast<T*>(arrays.outputs[k]) + index, arrays.streamed[k]);
    }
  }
}

template <class From, class To>
void copy_loop(Grid from_grid, Grid to_grid, int64_t rows, int64_t columns) {
  using V = RowBatch<Wide<From>>;
  const auto convert = [](From value) -> To {
    if constexpr (std::is_same_v<From, To>) return value;
    return static_cast<Wide<To>>(static_cast<Wide<From>>(value));
  };
  // In a transposition, the side with the long strides sets the pace, so the inner loop follows its short ones.
  const Grid& far = from_grid.column_stride > to_grid.column_stride ? from_grid : to_grid;
  if (rows >= 8 && far.row_stride == 1 && far.column_stride > 1) {
    for (Grid* grid : {&from_grid, &to_grid}) *grid = {grid->data, grid->column_stride, grid->row_stride};
    const int64_t count = rows;
    rows = columns;
    columns = count;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const From* from = static_cast<const From*>(from_grid.data) + row * from_grid.row_stride;
    To* to = static_cast<To*>(to_grid.data) + row * to_grid.row_stride;
    const int64_t from_step = from_grid.column_stride, to_step = to_grid.column_stride;
    if constexpr (std::is_same_v<Wide<From>, Wide<To>>) {
      if (columns >= V::kLanes && from_step <= 1 && to_step == 1) {
        const V first = static_cast<Wide<From>>(*from);
        for (int64_t next = 0; next < columns; next += V::kLanes) {
          const int64_t column = std::min(next, columns - V::kLanes);
          if constexpr (std::is_same_v<From, To>) {
            if (from_step == 1) {
              __builtin_memcpy(to + column, from + column, V::kLanes * sizeof(To));
              continue;
            }
          }
          (from_step == 1 ? V::load(from + column) : first).store(to + column);
        }
        continue;
      }
    }
    if constexpr (std::is_same_v<From, To>) {
      if (from_step == 2 && to_step == 1) {  // with the step known, the compiler can shuffle whole vectors
#pragma omp simd
        for (int64_t column = 0; column < columns; ++column)
          __builtin_memcpy(to + column, from + 2 * column, sizeof(To));
        continue;
      }
    }
    _Pragma("GCC unroll 4") for (int64_t column = 0; column < columns; ++column) {
      to[column * to_step] = convert(from[column * from_step]);
    }
  }
}

static ElementwiseKernel find_elementwise(const ElementwiseJob& job) {
  return visit_step(job.step, job.activation, [&](auto step) {
    return visit_dtype(job.dtype, [](auto t) { return &elementwise_loop<decltype(step), decltype(t)>; });
  });
}

static CopyKernel find_copy(Dtype from, Dtype to) {
  return visit_dtype(from, [&](auto source) {
    return visit_dtype(to, [](auto target) { return &copy_loop<decltype(source), decltype(target)>; });
  });
}

const Kernels kKernels{kName,     kRegisterBytes, find_elementwise, find_copy,
                       find_norm, add_partials,   add_partials,     finish_channels};

}  // namespace fused_residual::cpu::FR_ISA
