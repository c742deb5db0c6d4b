// Cuts a BatchNorm job into tiles that fit in cache. The cut depends on the shape alone, and partial sums are added in
// a fixed order, so results do not depend on the number of threads.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels.h"

namespace fused_residual::cpu {
namespace {

constexpr int64_t kTileElements = 8192;
constexpr int64_t kGrainElements = 16384;
constexpr int64_t kGrainCells = 4096, kFinishCells = 16;  // finishing a channel takes as long as adding this many
constexpr int64_t kFewestColumnRows = 32;                 // keeps the partial sums small beside the data
constexpr int64_t kNarrowRow = 256;

// The tensor as a matrix of `lines` coefficient sets by `slots` partial sums.
//   By row: a line is a channel, and a slot is a segment of one sample's planes.
//   By column, for planes too short to fill a vector: a line is a position in a row of whole samples, and a slot is a
//   group of such rows. A last, incomplete row is a slot of its own.
template <class S>
class Tiling {
 public:
  explicit Tiling(const NormJob& job) : job_(job), by_column_(job.inner < kBlock) {
    if (by_column_) {
      const int64_t sample = job.channels * job.inner;
      const int64_t samples_per_row = sample % kBlock == 0 ? 1 : ceil_div(kNarrowRow, sample);
      lines_ = sample * samples_per_row;
      whole_rows_ = job.outer / samples_per_row;
      tail_ = job.outer % samples_per_row * sample;
      tile_rows_ = std::max(kFewestColumnRows, kTileElements / lines_);
      slots_ = ceil_div(whole_rows_, tile_rows_) + (tail_ > 0);
    } else {
      lines_ = job.channels;
      segments_ = ceil_div(job.inner, kTileElements);
      tile_rows_ = std::max<int64_t>(1, kTileElements / job.inner);
      tiles_per_slot_ = ceil_div(lines_, tile_rows_);
      slots_ = job.outer * segments_;
    }
  }

  void use_running_statistics() const {
    for (int64_t channel = 0; channel < job_.channels; ++channel) job_.use_running_statistics<S>(channel);
  }

  void map(NormStep step) {
    spread_coefficients(step);
    const NormKernel kernel = kernels().norm(job_, step, by_column_);
    for_each_tile([&](NormTile& tile, int64_t) { kernel(tile); });
  }

  void sum(NormStep step) {
    spread_coefficients(step);
    const NormKernel kernel = kernels().norm(job_, step, by_column_);
    const int64_t cells = slots_ * lines_;
    // Left uninitialised, so that each part is first touched by the thread that fills it.
    const std::unique_ptr<S[]> storage(new S[3 * cells]);
    const Cells partials{storage.get(), storage.get() + cells, storage.get() + 2 * cells};
    for_each_tile([&](NormTile& tile, int64_t cell) {
      S* const shifts = partials.shifts + cell;
      const int64_t lines = by_column_ ? tile.width : tile.rows;
      std::fill_n(shifts, lines, S(0));
      tile.sums[0] = partials.firsts + cell;
      tile.sums[1] = partials.seconds + cell;
      if (step == NormStep::kMoments) {
        // The shift is the mean of an eighth of the tile. Being part of the data, that is never far from the whole's
        // mean, measured in the whole's deviation.
        tile.coefficients[kMean] = shifts;
        NormTile sample = tile;
        int64_t& length = by_column_ ? sample.rows : sample.width;
        length = std::max(ceil_div(length, 8), by_column_ ? 1 : kBlock);
        kernel(sample);
        const S share = S(1) / length;
#pragma omp simd
        for (int64_t line = 0; line < lines; ++line) shifts[line] = partials.firsts[cell + line] * share;
      }
      kernel(tile);
    });
    parallel_for(job_.channels, ceil_div(kGrainCells, cells / job_.channels + kFinishCells),
                 [&](int64_t begin, int64_t end) { finish_channels(step, partials, begin, end); });
  }

 private:
  struct Cells {
    S *shifts, *firsts, *seconds;
  };

  void finish_channels(NormStep step, const Cells& partials, int64_t begin, int64_t end) const {
    // In each sample, a channel has `run` adjacent lines.
    const int64_t run = by_column_ ? job_.inner : 1, sample = job_.channels * run, lines = (end - begin) * run;
    std::vector<double> pivots(lines), firsts(lines), seconds(lines);
    for (int64_t c = begin; c < end; ++c) std::fill_n(&pivots[(c - begin) * run], run, partials.shifts[c * run]);
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const S count = slot_count(slot);
      for (int64_t start = 0; start < (is_tail(slot) ? tail_ : lines_); start += sample) {
        const int64_t first_cell = slot * lines_ + start + begin * run;
#pragma omp simd
        for (int64_t line = 0; line < lines; ++line) {
          const int64_t i = first_cell + line;
          const auto [first, second] =
              Partial<S>{count, partials.shifts[i], partials.firsts[i], partials.seconds[i]}.about(pivots[line]);
          firsts[line] += first;
          seconds[line] += second;
        }
      }
    }
    for (int64_t channel = begin, line = 0; channel < end; ++channel) {
      Pair<double> total{};
      for (const int64_t last = line + run; line < last; ++line)
        total = total + Pair<double>{firsts[line], seconds[line]};
      job_.finish<S>(step, channel, pivots[line - 1], total);
    }
  }

  bool is_tail(int64_t slot) const { return tail_ > 0 && slot == slots_ - 1; }

  int64_t segment_start(int64_t segment) const {
    return segment * (job_.inner / segments_) + std::min(segment, job_.inner % segments_);
  }

  // The number of elements in each of a slot's partial sums.
  int64_t slot_count(int64_t slot) const {
    if (!by_column_) return segment_start(slot % segments_ + 1) - segment_start(slot % segments_);
    return is_tail(slot) ? 1 : std::min(tile_rows_, whole_rows_ - slot * tile_rows_);
  }

  // Gives every line its channel's coefficients.
  void spread_coefficients(NormStep step) {
    if (step == NormStep::kMoments) return;
    const int rows = visit_norm_step(step, job_.activation, [](auto chosen) { return chosen.kCoefficients; });
    if (lines_ != job_.channels) spread_.resize(rows * lines_);
    for (int k = 0; k < rows; ++k) {
      const S* values = coefficients_[k] = static_cast<const S*>(job_.coefficients[k]);
      if (lines_ == job_.channels) continue;
      S* line = spread_.data() + k * lines_;
      coefficients_[k] = line;
      while (line != coefficients_[k] + lines_) {
        for (int64_t c = 0; c < job_.channels; ++c) line = std::fill_n(line, job_.inner, values[c]);
      }
    }
  }

  NormTile tile_at(int64_t element, int64_t line, int64_t rows, int64_t width, int64_t row_stride) const {
    const int64_t offset = element * size_of(job_.dtype);
    NormTile tile{static_cast<const char*>(job_.x) + offset,
                  job_.other ? static_cast<const char*>(job_.other) + offset : nullptr,
                  job_.out ? static_cast<char*>(job_.out) + offset : nullptr,
                  rows,
                  width,
                  row_stride,
                  {},
                  {},
                  job_.activation.parameter};
    for (int k = 0; k < kCoefficientCount; ++k)
      tile.coefficients[k] = coefficients_[k] ? coefficients_[k] + line : nullptr;
    return tile;
  }

  // Pads the incomplete row to a whole one.
  template <class Work>
  void run_tail(int64_t slot, Work work) const {
    NormTile tile = tile_at(whole_rows_ * lines_, 0, 1, lines_, lines_);
    const int64_t bytes = tail_ * size_of(job_.dtype);
    std::vector<double> padded(3 * lines_);
    void* const out = tile.out;
    tile.x = std::memcpy(padded.data(), tile.x, bytes);
    if (tile.other) tile.other = std::memcpy(padded.data() + lines_, tile.other, bytes);
    tile.out = padded.data() + 2 * lines_;
    work(tile, slot * lines_);
    if (out && !tile.sums[0]) std::memcpy(out, tile.out, bytes);
  }

  // Calls `work(tile, its first cell in the matrix)`.
  template <class Work>
  void for_each_tile(Work work) const {
    const int64_t tiles = slots_ * tiles_per_slot_, elements = job_.outer * job_.channels * job_.inner;
    parallel_for(tiles, ceil_div(kGrainElements, ceil_div(elements, tiles)), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t slot = index / tiles_per_slot_, line = index % tiles_per_slot_ * tile_rows_;
        if (is_tail(slot)) {
          run_tail(slot, work);
          continue;
        }
        NormTile tile = by_column_
                            ? tile_at(slot * tile_rows_ * lines_, 0, slot_count(slot), lines_, lines_)
                            : tile_at((slot / segments_ * lines_ + line) * job_.inner + segment_start(slot % segments_),
                                      line, std::min(tile_rows_, lines_ - line), slot_count(slot), job_.inner);
        work(tile, slot * lines_ + line);
      }
    });
  }

  const NormJob& job_;
  const bool by_column_;
  int64_t lines_, slots_, tile_rows_;
  int64_t tiles_per_slot_ = 1, segments_ = 1, whole_rows_ = 0, tail_ = 0;
  const S* coefficients_[kCoefficientCount] = {};
  std::vector<S> spread_;
};

}  // namespace

void run(const NormJob& job, Direction direction) {
  visit_dtype(job.dtype, [&](auto t) { run_norm_passes(job, direction, Tiling<Wide<decltype(t)>>(job)); });
}

}  // namespace fused_residual::cpu
