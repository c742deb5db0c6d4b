// The inner loops, compiled once per instruction set. The including file defines FR_ISA, the namespace that keeps
// each copy apart, and in it kName and kRegisterBytes.
#pragma once

#include "math.h"

namespace fused_residual::cpu::FR_ISA {

// Four registers keep the arithmetic units busy. Rows can be too short for that many.
inline constexpr int kParts = 4;
template <class S>
using RowBatch = Batch<S, std::min<int>(kParts, kShortestRow / kWidth<S>)>;

// An array that may be absent, and then reads as -0. A branch here would make the compiler load early and spill.
template <class V, class T>
class Source {
 public:
  FR_INLINE void open(const void* array) {
    data_ = array ? static_cast<const T*>(array) : absent_;
    index_mask_ = array ? -1 : 0;
    if (!array) V(-0.0).store(absent_);
  }
  FR_INLINE V operator[](int64_t index) const { return V::load(data_ + (index & index_mask_)); }

 private:
  const T* data_;
  int64_t index_mask_;
  T absent_[V::kLanes];
};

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
      if (T* copy = static_cast<T*>(arrays.outputs[StepT::kOutputs - 1])) {
        __builtin_memcpy(copy + index, static_cast<const T*>(arrays.inputs[0]) + index, V::kLanes * sizeof(T));
      }
    }
    if constexpr (StepT::kCodes == Codes::kReadBits) e.bit = V::Condition::load(arrays.codes + index / 8);
    if constexpr (StepT::kCodes == Codes::kReadBytes) e.byte = V::load(arrays.codes + index);
    StepT::apply(e, constants);
    if constexpr (StepT::kCodes == Codes::kWriteBits) e.bit.store(arrays.codes + index / 8);
    if constexpr (StepT::kCodes == Codes::kWriteBytes) e.byte.store(arrays.codes + index);
    FR_UNROLL for (int k = 0; k < StepT::kOutputs - StepT::kCopiesInput; ++k) {
      if (arrays.outputs[k]) e.out[k].store(static_cast<T*>(arrays.outputs[k]) + index);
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

// A row's last batch moves back to end with the row. Lanes that it repeats count once.
template <class StepT, class T, bool kByColumn>
void norm_loop(const NormTile& given) {
  using S = Wide<T>;
  using V = RowBatch<S>;
  const NormTile tile = given;
  const V parameter = static_cast<S>(tile.parameter);
  Source<V, T> other;
  other.open(tile.other);
  const int64_t last = tile.width - V::kLanes;
  const auto fresh = V::Condition::from_bits(~0u << (-tile.width & (V::kLanes - 1)));
  S* const sums[] = {static_cast<S*>(tile.sums[0]), static_cast<S*>(tile.sums[1])};
  if constexpr (StepT::kSums && kByColumn) {
    for (S* sum : sums) __builtin_memset(sum, 0, tile.width * sizeof(S));
  }
  const T* const x = static_cast<const T*>(tile.x);
  T* const out = static_cast<T*>(tile.out);
  V coefficients[StepT::kCoefficients];
  for (int64_t plane = 0; plane < tile.planes; ++plane) {
    Pair<V> total{0, 0};
    FR_UNROLL for (int k = 0; k < StepT::kCoefficients && !kByColumn; ++k) {
      coefficients[k] = static_cast<const S*>(tile.coefficients[k])[plane];
    }
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t start = plane * tile.plane_stride + row * tile.row_stride;
      const auto take = [&](int64_t column, const V& other_value, bool repeats) __attribute__((always_inline)) {
        FR_UNROLL for (int k = 0; k < StepT::kCoefficients && kByColumn; ++k) {
          coefficients[k] = V::load(static_cast<const S*>(tile.coefficients[k]) + column);
        }
        auto result = StepT::apply(V::load(x + start + column), other_value, coefficients, parameter);
        if constexpr (StepT::kSums) {
          if (out) result.first.store(out + start + column);
          if (repeats) result = {select(fresh, result.first, V(0)), select(fresh, result.second, V(0))};
          if constexpr (kByColumn) {
            (V::load(sums[0] + column) + result.first).store(sums[0] + column);
            (V::load(sums[1] + column) + result.second).store(sums[1] + column);
          } else {
            total = total + result;
          }
        } else {
          result.store(out + start + column);
        }
      };
      const V last_other = other[start + last];  // before the batch in front of it can overwrite it
      int64_t column = 0;
      for (; column <= last; column += V::kLanes) take(column, other[start + column], false);
      if (column < tile.width) take(last, last_other, true);
    }
    if constexpr (StepT::kSums && !kByColumn) {
      sums[0][plane] = total.first.sum();
      sums[1][plane] = total.second.sum();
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

static NormKernel find_norm(Dtype dtype, NormStep which, const Activation& activation, bool by_column) {
  return visit_norm_step(which, activation, [&](auto step) {
    return visit_dtype(dtype, [&](auto t) {
      return by_column ? &norm_loop<decltype(step), decltype(t), true> : &norm_loop<decltype(step), decltype(t), false>;
    });
  });
}

const Kernels kKernels{kName, kRegisterBytes, find_elementwise, find_copy, find_norm};

}  // namespace fused_residual::cpu::FR_ISA
