// Cuts a range of a BatchNorm job's channels into tiles that fit in cache. Which elements share a partial sum depends
// on the job's shape alone.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "kernels.h"

namespace fused_residual::cpu {

// The channels as a matrix of `lines` coefficient sets by `slots` partial sums.
//   By plane: a line is a channel, and a slot is its planes in a group of samples, or a segment of one large plane.
//   By column, for planes too short to fill a vector: a line is a position in a row of whole samples, and a slot is a
//   group of such rows. A last, incomplete row is a slot of its own.
class NormTiling {
 public:
  static constexpr int64_t kTileElements = 8192;

  static bool is_by_column(const NormJob& job) { return job.inner < kShortestRow; }

  // Where a row holds several samples, the range is all of the channels.
  NormTiling(const NormJob& job, int64_t first_channel, int64_t channels)
      : job_(job), first_channel_(first_channel), by_column_(is_by_column(job)) {
    const int64_t sample = job.channels * job.inner;
    const int64_t samples_per_row = !by_column_ || sample % kShortestRow == 0 ? 1 : ceil_div(kNarrowRow, sample);
    row_stride_ = sample * samples_per_row;
    whole_rows_ = job.outer / samples_per_row;
    tail_ = job.outer % samples_per_row * sample;
    if (by_column_) {
      lines_ = tile_lines_ = channels * job.inner * samples_per_row;
      // More rows make fewer partial sums, and fewer make more tiles and less rounding.
      const int64_t most_rows = std::clamp<int64_t>(8 * kTileElements / row_stride_, 32, 1024);
      // A few equal tiles, a power of two of them, share out evenly among threads.
      const uint64_t tiles = ceil_div(std::max<int64_t>(whole_rows_, 1), most_rows);
      tile_rows_ = ceil_div(std::max<int64_t>(whole_rows_, 1), tiles < 32 ? std::bit_ceil(tiles) : tiles);
    } else {
      lines_ = channels;
      segments_ = ceil_div(job.inner, kTileElements);
      tile_rows_ = std::min(kRowsTogether, job.outer);
      tile_lines_ = std::max<int64_t>(1, kTileElements / (tile_rows_ * job.inner));
    }
    slots_ = ceil_div(whole_rows_, tile_rows_) * segments_ + (tail_ > 0);
  }

  bool by_column() const { return by_column_; }
  int64_t lines() const { return lines_; }
  int64_t slots() const { return slots_; }
  // How many adjacent lines a channel has in each sample.
  int64_t run() const { return by_column_ ? job_.inner : 1; }
  int64_t lines_in(int64_t slot) const { return is_tail(slot) ? tail_ : lines_; }

  // Whether `kept` has the type and layout of the result.
  bool can_keep_in_result() const { return size_of(job_.dtype) >= 4 && kept_row_stride() == row_stride_ && tail_ == 0; }

  // A tile's `kept` has the layout of the tensor without its other channels, and ends with a whole row.
  int64_t kept_row_stride() const { return lines_ * (by_column_ ? 1 : job_.inner); }
  int64_t kept_elements() const { return (whole_rows_ + (tail_ > 0)) * kept_row_stride(); }

  // The number of elements in each of a slot's partial sums.
  int64_t count_in(int64_t slot) const {
    return is_tail(slot) ? 1 : rows_in(slot) * (by_column_ ? 1 : width_of(slot % segments_));
  }

  // Calls `work(tile, its slot, its first line)` on several threads. `whole` has the job's arrays and every line's
  // coefficients.
  template <class S, class Work>
  void for_each_tile(const NormTile& whole, Work work) const {
    const int64_t tiles_per_slot = ceil_div(lines_, tile_lines_), tiles = slots_ * tiles_per_slot;
    const int64_t elements = whole_rows_ * lines_ * (by_column_ ? 1 : job_.inner) + tail_;
    // Threads with different channels start at different samples. Meeting on a fresh huge page, each would clear it.
    const int64_t start = tiles * first_channel_ / job_.channels;
    parallel_for(tiles, ceil_div(kGrainElements, ceil_div(elements, tiles)), [&](int64_t begin, int64_t end) {
      for (int64_t turn = begin; turn < end; ++turn) {
        const int64_t index = (start + turn) % tiles;
        const int64_t slot = index / tiles_per_slot, line = index % tiles_per_slot * tile_lines_;
        NormTile tile = tile_at<S>(whole, slot, line);
        for (const void*& values : tile.coefficients) values = values ? static_cast<const S*>(values) + line : nullptr;
        is_tail(slot) ? run_padded(tile, [&] { work(tile, slot, line); }) : work(tile, slot, line);
      }
      if (whole.streamed) finish_streaming();
    });
  }

 private:
  static constexpr int64_t kGrainElements = 16384;
  static constexpr int64_t kNarrowRow = 256;

  bool is_tail(int64_t slot) const { return tail_ > 0 && slot == slots_ - 1; }
  int64_t first_row(int64_t slot) const { return std::min(slot / segments_ * tile_rows_, whole_rows_); }
  int64_t rows_in(int64_t slot) const {
    return is_tail(slot) ? 1 : std::min(tile_rows_, whole_rows_ - first_row(slot));
  }

  int64_t segment_start(int64_t segment) const {
    return segment * (job_.inner / segments_) + std::min(segment, job_.inner % segments_);
  }
  int64_t width_of(int64_t segment) const { return segment_start(segment + 1) - segment_start(segment); }

  template <class S>
  NormTile tile_at(NormTile tile, int64_t slot, int64_t line) const {
    const int64_t within_row = line * job_.inner + segment_start(slot % segments_);
    const int64_t element = first_row(slot) * row_stride_ + first_channel_ * job_.inner + within_row;
    tile.kept_row_stride = kept_row_stride();
    if (tile.kept) tile.kept = static_cast<S*>(tile.kept) + first_row(slot) * tile.kept_row_stride + within_row;
    tile.x = advance(tile.x, job_.dtype, element);
    if (tile.other) tile.other = advance(tile.other, job_.dtype, element);
    if (tile.out) tile.out = advance(tile.out, job_.dtype, element);
    tile.planes = by_column_ ? 1 : std::min(tile_lines_, lines_ - line);
    tile.rows = rows_in(slot);
    tile.width = by_column_ ? lines_ : width_of(slot % segments_);
    tile.plane_stride = job_.inner;
    tile.row_stride = row_stride_;
    // A row of whole batches, among rows that are whole too, is a row of whole cache lines.
    tile.streamed &= !is_tail(slot) && starts_cache_line(tile.out) && tile.width % kShortestRow == 0 &&
                     (by_column_ ? row_stride_ : job_.inner) % kShortestRow == 0;
    return tile;
  }

  // Points the tile of the incomplete row at whole rows while `work` runs.
  template <class Work>
  void run_padded(NormTile& tile, Work work) const {
    const int64_t bytes = tail_ * size_of(job_.dtype);
    std::vector<double> padded(3 * lines_);
    void* const out = tile.out;
    tile.x = std::memcpy(padded.data(), tile.x, bytes);
    if (tile.other) tile.other = std::memcpy(padded.data() + lines_, tile.other, bytes);
    if (out) tile.out = padded.data() + 2 * lines_;
    work();
    if (out) std::memcpy(out, tile.out, bytes);
  }

  const NormJob& job_;
  const int64_t first_channel_;
  const bool by_column_;
  int64_t lines_, slots_, tile_lines_, tile_rows_, row_stride_, whole_rows_, tail_;
  int64_t segments_ = 1;
};

}  // namespace fused_residual::cpu
