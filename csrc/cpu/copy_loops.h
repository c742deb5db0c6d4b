// Copies between an operand of any strides or dtype and a plain array, compiled once per instruction set.
#pragma once

#include "memory.h"

namespace fused_residual::cpu::FR_ISA {

template <class T>
FR_INLINE T* element_at(const Grid& grid, int64_t row, int64_t column) {
  return static_cast<T*>(grid.data) + row * grid.row_stride + column * grid.column_stride;
}

// Calls `work(start)` on pieces that cover `count`, which is at least kPiece. The last one moves back to end with it.
template <int kPiece, class Work>
FR_INLINE void for_each_piece(int64_t count, Work work) {
  for (int64_t next = 0; next < count; next += kPiece) work(std::min(next, count - kPiece));
}

// In each square of kCount by kCount cells, swaps the cells across the diagonal. A cell is kCell by kCell elements.
template <int kCell, int kCount, class Line, int kSide>
FR_INLINE void transpose_cells(Line (&lines)[kSide]) {
  constexpr int kSpan = kCell * kCount;
  // Interleaving the cells of a span's two halves, log2(kCount) times, is a transposition.
  constexpr auto source = [](int i) { return i / kSpan * kSpan + i % kSpan / kCell / 2 * kCell + i % kCell; };
  constexpr auto is_odd = [](int i) { return i / kCell % 2; };
  Line lower = {};
  FR_UNROLL for (int i = 0; i < kSide; ++i) lower[i] = source(i) + is_odd(i) * kSide;
  FR_UNROLL for (int round = 1; round < kCount; round *= 2) {
    Line mixed[kSide];
    FR_UNROLL for (int i = 0; i < kSide; ++i) {
      mixed[i] =
          __builtin_shuffle(lines[source(i)], lines[source(i) + kSpan / 2], is_odd(i) ? lower + kSpan / 2 : lower);
    }
    FR_UNROLL for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
}

// `from` has adjacent rows and `to` adjacent columns. False if the grid is too thin for a square of 16-byte lines.
template <class Bits, int kSide = std::min<int>(kLargestSquare, kWidth<Bits>)>
bool transpose(const Grid from, const Grid to, int64_t rows, int64_t columns) {
  constexpr int kCheap = 16 / sizeof(Bits);  // shuffles within 16 bytes cost least
  if constexpr (kSide < kCheap) {
    return false;
  } else {
    if (std::min(rows, columns) < kSide) return transpose<Bits, kSide / 2>(from, to, rows, columns);
    using Line = typename VectorOf<Bits, kSide>::type;
    const int64_t from_step = from.column_stride, to_step = to.row_stride;
    for_each_piece<kSide>(columns, [&](int64_t column) __attribute__((always_inline)) {
      const Bits* const source = element_at<Bits>(from, 0, column);
      Bits* const target = element_at<Bits>(to, 0, column);
      for_each_piece<kSide>(rows, [=](int64_t row) __attribute__((always_inline)) {
        Line lines[kSide];
        FR_UNROLL for (int i = 0; i < kSide; ++i) lines[i] = load_unaligned<Line>(source + row + i * from_step);
        transpose_cells<1, kCheap>(lines);
        transpose_cells<kCheap, kSide / kCheap>(lines);
        FR_UNROLL for (int i = 0; i < kSide; ++i) store_unaligned(target + row * to_step + i * to_step, lines[i]);
      });
    });
    return true;
  }
}

// `to` has adjacent columns, and a row of `from` is either adjacent too or one repeated element.
template <class Bits, int kLanes = kWidth<Bits>>
void move_rows(const Grid from, const Grid to, int64_t rows, int64_t columns) {
  if constexpr (kLanes > 1) {
    if (columns < kLanes) return move_rows<Bits, kLanes / 2>(from, to, rows, columns);
  }
  using Line = typename VectorOf<Bits, kLanes>::type;
  for (int64_t row = 0; row < rows; ++row) {
    const Bits* const source = element_at<Bits>(from, row, 0);
    Bits* const target = element_at<Bits>(to, row, 0);
    if (from.column_stride == 0) {
      const Line repeated = Line{} + load_unaligned<Bits>(source);
      for_each_piece<kLanes>(columns, [&](int64_t column) { store_unaligned(target + column, repeated); });
    } else {
      for_each_piece<kLanes>(columns, [&](int64_t column) {
        prefetch_past<kLanes>(source + column);
        store_unaligned(target + column, load_unaligned<Line>(source + column));
      });
    }
  }
}

template <class From, class To>
void copy_elements(Grid from, Grid to, int64_t rows, int64_t columns) {
  // In a transposition, the side with the long strides sets the pace, so the inner loop follows its short ones.
  const Grid& far = from.column_stride > to.column_stride ? from : to;
  if (rows >= 8 && far.row_stride == 1 && far.column_stride > 1) {
    from = from.flipped();
    to = to.flipped();
    const int64_t count = rows;
    rows = columns;
    columns = count;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const From* const source = element_at<From>(from, row, 0);
    To* const target = element_at<To>(to, row, 0);
    const auto copy_one = [&](int64_t column, int64_t from_step, int64_t to_step) {
      const From value = load_unaligned<From>(source + column * from_step);
      if constexpr (std::is_same_v<From, To>) {
        store_unaligned(target + column * to_step, value);
      } else {
        target[column * to_step] = static_cast<Wide<To>>(static_cast<Wide<From>>(value));
      }
    };
    // With the step known, the compiler can shuffle whole vectors.
    if (std::is_same_v<From, To> && from.column_stride == 2 && to.column_stride == 1) {
#pragma omp simd
      for (int64_t column = 0; column < columns; ++column) copy_one(column, 2, 1);
    } else {
      _Pragma("GCC unroll 4") for (int64_t column = 0; column < columns; ++column) {
        copy_one(column, from.column_stride, to.column_stride);
      }
    }
  }
}

template <class Bits>
void move_loop(Grid from, Grid to, int64_t rows, int64_t columns) {
  if (from.column_stride <= 1 && to.column_stride == 1) return move_rows<Bits>(from, to, rows, columns);
  if (from.row_stride == 1 && to.column_stride == 1 && transpose<Bits>(from, to, rows, columns)) return;
  if (from.column_stride == 1 && to.row_stride == 1 && transpose<Bits>(from.flipped(), to.flipped(), columns, rows)) {
    return;
  }
  copy_elements<Bits, Bits>(from, to, rows, columns);
}

template <class From, class To>
void convert_loop(const Grid from, const Grid to, int64_t rows, int64_t columns) {
  if constexpr (std::is_same_v<Wide<From>, Wide<To>>) {
    using V = RowBatch<Wide<From>>;
    if (columns >= V::kLanes && from.column_stride <= 1 && to.column_stride == 1) {
      for (int64_t row = 0; row < rows; ++row) {
        const From* const source = element_at<From>(from, row, 0);
        To* const target = element_at<To>(to, row, 0);
        const V first = static_cast<Wide<From>>(*source);
        for_each_piece<V::kLanes>(columns, [&](int64_t column) {
          (from.column_stride == 1 ? load_batch<V>(source + column) : first).store(target + column);
        });
      }
      return;
    }
  }
  copy_elements<From, To>(from, to, rows, columns);
}

static CopyKernel find_copy(Dtype from, Dtype to) {
  return visit_dtype(from, [&]<class From>(From) {
    return visit_dtype(to, []<class To>(To) -> CopyKernel {
      if constexpr (std::is_same_v<From, To>) {
        return &move_loop<std::conditional_t<sizeof(To) == 2, int16_t, Integer<To>>>;
      } else {
        return &convert_loop<From, To>;
      }
    });
  });
}

}  // namespace fused_residual::cpu::FR_ISA
