// The loops of a BatchNorm job over its elements, compiled once per instruction set.
#pragma once

#include "math.h"
#include "memory.h"

namespace fused_residual::cpu::FR_ISA {

// In the place of an activation whose gradient has been applied already.
struct Applied : TwoSlopes {
  template <class V>
  static FR_INLINE bool passes(V) {
    return true;
  }
  template <class V>
  static FR_INLINE V gate(bool, V grad, V) {
    return grad;
  }
};

// At four registers a batch, AVX2 spills the sums, and two slopes are too little work to hide that.
template <class StepT>
inline constexpr bool kHalvesBatch = false;
template <class Act>
inline constexpr bool kHalvesBatch<NormGradientSums<Act>> = Act::kTwoSlopes && kRegisterBytes == 32;

// A row's last batch moves back to end with the row. Lanes that it repeats count once.
template <class StepT, class T, bool kByColumn, bool kFromKept>
void norm_loop(const NormTile& given) {
  using S = Wide<T>;
  using V = std::conditional_t<kHalvesBatch<StepT>, Batch<S, 2>, RowBatch<S>>;
  const NormTile tile = given;
  const V parameter = static_cast<S>(tile.parameter);
  Source<V, std::conditional_t<kFromKept, S, T>> other;
  other.open(kFromKept ? tile.kept : tile.other);
  const int64_t last = tile.width - V::kLanes;
  const auto fresh = V::Condition::from_bits(~uint64_t{0} << (-tile.width & (V::kLanes - 1)));
  S* const sums[] = {static_cast<S*>(tile.sums[0]), static_cast<S*>(tile.sums[1])};
  const T* const x = static_cast<const T*>(tile.x);
  T* const out = static_cast<T*>(tile.out);
  S* const kept = static_cast<S*>(tile.kept);
  V coefficients[StepT::kCoefficients];
  // Rows that go together lie far apart, so that each is a plain stream to the prefetcher, and an odd number apart, so
  // that they fall in different cache sets. Streamed rows go singly by column, where they then make one stream, and
  // when they are whole pages apart, where their stores would get in each other's way.
  const bool singly = !StepT::kSums && tile.streamed && (kByColumn || tile.row_stride * sizeof(T) % kPage == 0);
  const int64_t apart = singly ? tile.rows : ceil_div(tile.rows, kRowsTogether) | (tile.rows > kRowsTogether);
  if constexpr (StepT::kSums && kByColumn) {
    for (S* sum : sums) __builtin_memset(sum, 0, tile.width * sizeof(S));
  }

  for (int64_t plane = 0; plane < tile.planes; ++plane) {
    Pair<V> plane_total{0, 0};
    FR_UNROLL for (int k = 0; k < StepT::kCoefficients && !kByColumn; ++k) {
      coefficients[k] = static_cast<const S*>(tile.coefficients[k])[plane];
    }
    const auto visit = [&](int64_t first_row, int64_t column, bool repeats) __attribute__((always_inline)) {
      FR_UNROLL for (int k = 0; k < StepT::kCoefficients && kByColumn; ++k) {
        coefficients[k] = V::load(static_cast<const S*>(tile.coefficients[k]) + column);
      }
      Pair<V> total{0, 0};
      for (int64_t row = first_row; row < tile.rows; row += apart) {
        const int64_t index = plane * tile.plane_stride + row * tile.row_stride + column;
        const int64_t kept_index = plane * tile.plane_stride + row * tile.kept_row_stride + column;
        auto result =
            StepT::apply(load_batch<V>(x + index), other[kFromKept ? kept_index : index], coefficients, parameter);
        if constexpr (StepT::kSums) {
          if (kept) result.first.store(kept + kept_index);
          if (repeats) result = {select(fresh, result.first, V(0)), select(fresh, result.second, V(0))};
          total = total + result;
        } else {
          // Where `kept` is `out`, the repeated lanes have just lost their input.
          if (repeats && kFromKept) result = select(fresh, result, V::load(out + index));
          store_batch(result, out + index, tile.streamed);
        }
      }
      if constexpr (StepT::kSums && kByColumn) {
        (V::load(sums[0] + column) + total.first).store(sums[0] + column);
        (V::load(sums[1] + column) + total.second).store(sums[1] + column);
      } else if constexpr (StepT::kSums) {
        plane_total = plane_total + total;
      }
    };
    for (int64_t first_row = 0; first_row < apart; ++first_row) {
      int64_t column = 0;
      for (; column <= last; column += V::kLanes) visit(first_row, column, false);
      if (column < tile.width) visit(first_row, last, true);
    }
    if constexpr (StepT::kSums && !kByColumn) {
      sums[0][plane] = plane_total.first.sum();
      sums[1][plane] = plane_total.second.sum();
    }
  }
}

template <class StepT, class T, bool kFromKept = false>
NormKernel loop_for(bool by_column) {
  return by_column ? &norm_loop<StepT, T, true, kFromKept> : &norm_loop<StepT, T, false, kFromKept>;
}

static NormKernel find_norm(const NormLoop& loop) {
  return visit_dtype(loop.dtype, [&]<class T>(T) {
    if (loop.from_kept) {
      return loop.step == NormStep::kBackward ? loop_for<NormBackward<Applied>, T, true>(loop.by_column)
                                              : loop_for<NormBackwardFrozen<Applied>, T, true>(loop.by_column);
    }
    return visit_norm_step(loop.step, loop.activation,
                           [&]<class StepT>(StepT) { return loop_for<StepT, T>(loop.by_column); });
  });
}

}  // namespace fused_residual::cpu::FR_ISA
