// The inner loops of one instruction set. They see only runs of adjacent elements; the callers own strides and threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include "../elementwise.h"
#include "../norm.h"

namespace fused_residual::cpu {

inline constexpr int kCacheLine = 64, kPage = 4096;

// Every instruction set's batch divides this.
inline constexpr int64_t kBlock = 64;

struct Arrays {
  void* inputs[kMaxInputs];
  void* outputs[kMaxOutputs];
  uint8_t* codes;
  bool streamed[kMaxOutputs];  // written past the caches, which needs whole cache lines
};

// `count` is a multiple of kBlock.
using ElementwiseKernel = void (*)(const ElementwiseJob& job, const Arrays& arrays, int64_t count);

struct Grid {
  void* data;
  int64_t row_stride, column_stride;

  FR_INLINE Grid flipped() const { return {data, column_stride, row_stride}; }
};

// Transpositions go by squares of at most this side, so they are fastest on a multiple of this many rows.
inline constexpr int64_t kLargestSquare = 16;

using CopyKernel = void (*)(Grid from, Grid to, int64_t rows, int64_t columns);

inline constexpr int64_t kShortestRow = 32;
// Rows that a loop walks side by side. They share coefficients and sums, and each is one more stream from memory.
inline constexpr int64_t kRowsTogether = 4;

// `planes` matrices, whose rows are at least kShortestRow adjacent elements. Coefficients and sums belong either to the
// planes, or to the columns of a single plane. A summing step also stores its first terms, unrounded, if there is a
// `kept`, which may be the memory of a later step's `out`.
struct NormTile {
  const void *x, *other;
  void *out, *kept;
  int64_t planes, rows, width, plane_stride, row_stride, kept_row_stride;
  const void* coefficients[kCoefficientCount];
  void* sums[2];
  double parameter;
  bool streamed;  // as in Arrays, for `out`
};

using NormKernel = void (*)(const NormTile& tile);

struct NormLoop {
  Dtype dtype;
  NormStep step;
  Activation activation;
  bool by_column;
  bool from_kept;  // a backward step reads the activation's gradient from `kept`
};

// `lines` partial sums over `count` elements each. Without shifts they are plain sums.
template <class S>
struct Partials {
  const S *shifts, *firsts, *seconds;
  S count;
  int64_t lines;
};

struct Totals {
  double *pivots, *firsts, *seconds;
};

struct Kernels {
  const char* name;
  int register_bytes;
  ElementwiseKernel (*elementwise)(const ElementwiseJob& job);
  CopyKernel (*copy)(Dtype from, Dtype to);
  NormKernel (*norm)(const NormLoop& loop);
  void (*add_floats)(const Partials<float>& partials, const Totals& totals);
  void (*add_doubles)(const Partials<double>& partials, const Totals& totals);
  void (*finish)(const NormJob& job, NormStep step, int64_t first_channel, int64_t channels, const Totals& totals);
  void (*use_running_statistics)(const NormJob& job, int64_t first_channel, int64_t channels);

  void add(const Partials<float>& partials, const Totals& totals) const { add_floats(partials, totals); }
  void add(const Partials<double>& partials, const Totals& totals) const { add_doubles(partials, totals); }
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
// Whether the start of a result would leave the caches before its end is written.
bool outgrows_caches(int64_t bytes);
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work);

inline bool starts_cache_line(const void* address) { return reinterpret_cast<uintptr_t>(address) % kCacheLine == 0; }

// Other threads may not see a thread's streamed stores until it has called this.
inline void finish_streaming() {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
}

}  // namespace fused_residual::cpu
