// The inner loops of one instruction set. They see only runs of adjacent elements; the callers own strides and threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include "../elementwise.h"
#include "../norm.h"

namespace fused_residual::cpu {

// Every instruction set's batch divides this.
inline constexpr int64_t kBlock = 64;

struct Arrays {
  void* inputs[kMaxInputs];
  void* outputs[kMaxOutputs];
  uint8_t* codes;
};

// `count` is a multiple of kBlock.
using ElementwiseKernel = void (*)(const ElementwiseJob& job, const Arrays& arrays, int64_t count);

struct Grid {
  void* data;
  int64_t row_stride, column_stride;
};

using CopyKernel = void (*)(Grid from, Grid to, int64_t rows, int64_t columns);

inline constexpr int64_t kShortestRow = 32;

// `planes` matrices, whose rows are at least kShortestRow adjacent elements. Coefficients and sums belong either to the
// planes, or to the columns of a single plane. A summing step also stores its first terms if there is an `out`, which
// a later step may have as its `other`.
struct NormTile {
  const void *x, *other;
  void* out;
  int64_t planes, rows, width, plane_stride, row_stride;
  const void* coefficients[kCoefficientCount];
  void* sums[2];
  double parameter;
};

using NormKernel = void (*)(const NormTile& tile);

struct Kernels {
  const char* name;
  int register_bytes;
  ElementwiseKernel (*elementwise)(const ElementwiseJob& job);
  CopyKernel (*copy)(Dtype from, Dtype to);
  NormKernel (*norm)(Dtype dtype, NormStep step, const Activation& activation, bool by_column);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

// These come from runtime.cpp, the only file here that needs libtorch.
const Kernels& kernels();
int thread_count();
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work);

}  // namespace fused_residual::cpu
