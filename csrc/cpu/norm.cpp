// The passes of a BatchNorm job. Partial sums are added in a fixed order, so results do not depend on the number of
// threads.
#include <numeric>

#include "buffer.h"
#include "norm_tiling.h"

namespace fused_residual::cpu {
namespace {

constexpr int64_t kGrainCells = 32768, kFinishCells = 32;  // finishing a channel takes as long as adding this many
constexpr int64_t kGrainChannels = 4096;
constexpr int64_t kBlockElements = 1 << 17;  // enough to make the cost of starting a block small
constexpr int64_t kShortestBlockRun = 1024;  // of a block in one sample: memory is slow to read in shorter runs
constexpr int64_t kFewRows = 128;
constexpr int64_t kCachedElements = 1 << 21, kScratchElements = 1 << 19;

// The passes over a range of channels.
template <class S>
class Passes {
 public:
  Passes(const NormJob& job, int64_t first_channel, int64_t channels)
      : job_(job), first_channel_(first_channel), channels_(channels), tiling_(job, first_channel, channels) {}

  void use_running_statistics() const {
    parallel_for(channels_, kGrainChannels, [&](int64_t begin, int64_t end) {
      kernels().use_running_statistics(job_, first_channel_ + begin, end - begin);
    });
  }

  void map(NormStep step) {
    const NormKernel kernel = kernel_for(step, kept_ != nullptr);
    NormTile whole = describe(step);
    whole.out = job_.out;
    whole.streamed = kept_ != job_.out && outgrows_caches(job_.numel() * size_of(job_.dtype));
    tiling_.for_each_tile<S>(whole, [&](NormTile& tile, int64_t, int64_t) { kernel(tile); });
  }

  void sum(NormStep step) {
    const bool moments = step == NormStep::kMoments;
    if (!moments && job_.out && !has_two_slopes(job_.activation)) find_room_for_gradient();
    const NormKernel kernel = kernel_for(step, false);
    const int64_t cells = tiling_.slots() * tiling_.lines();
    Buffer<S> buffer;
    S* const storage = buffer.allocate((moments ? 3 : 2) * cells);
    const Cells partials{moments ? storage + 2 * cells : nullptr, storage, storage + cells};
    tiling_.for_each_tile<S>(describe(step), [&](NormTile& tile, int64_t slot, int64_t line) {
      const int64_t cell = slot * tiling_.lines() + line;
      tile.sums[0] = partials.firsts + cell;
      tile.sums[1] = partials.seconds + cell;
      if (moments) choose_shifts(kernel, tile, partials.shifts + cell);
      kernel(tile);
    });
    parallel_for(channels_, ceil_div(kGrainCells, cells / channels_ + kFinishCells),
                 [&](int64_t begin, int64_t end) { finish_channels(step, partials, begin, end); });
  }

 private:
  struct Cells {
    S *shifts, *firsts, *seconds;
  };

  NormKernel kernel_for(NormStep step, bool from_kept) const {
    return kernels().norm({job_.dtype, step, job_.activation, tiling_.by_column(), from_kept});
  }

  // In cache, keeping a smooth activation's gradient for the next pass is cheaper than computing it twice.
  void find_room_for_gradient() {
    const bool out_serves = tiling_.can_keep_in_result();
    if (tiling_.kept_elements() > (out_serves ? kCachedElements : kScratchElements)) return;
    kept_ = out_serves ? job_.out : scratch_.allocate(tiling_.kept_elements());
  }

  int64_t lines_of(const NormTile& tile) const { return tiling_.by_column() ? tile.width : tile.planes; }

  // A shift is the mean of an eighth of the tile. Being part of the data, that is never far from the whole's mean,
  // measured in the whole's deviation.
  void choose_shifts(NormKernel moments, NormTile& tile, S* shifts) const {
    const int64_t lines = lines_of(tile);
    std::fill_n(shifts, lines, S(0));
    tile.coefficients[kMean] = shifts;
    NormTile sample = tile;
    sample.rows = ceil_div(tile.rows, 8);
    if (!tiling_.by_column()) sample.width = std::max(tile.width * tile.rows / 8, kShortestRow);
    moments(sample);
    const S share = S(1) / (sample.rows * (tiling_.by_column() ? 1 : sample.width));
#pragma omp simd
    for (int64_t line = 0; line < lines; ++line) shifts[line] = static_cast<S*>(tile.sums[0])[line] * share;
  }

  void finish_channels(NormStep step, const Cells& partials, int64_t begin, int64_t end) const {
    const int64_t run = tiling_.run(), sample = channels_ * run, lines = (end - begin) * run;
    std::vector<double> storage(3 * lines);
    double *const pivots = storage.data(), *const firsts = pivots + lines, *const seconds = firsts + lines;
    for (int64_t offset = 0; offset < run && partials.shifts; ++offset) {
      for (int64_t line = 0; line < lines; line += run) pivots[line + offset] = partials.shifts[begin * run + line];
    }
    for (int64_t slot = 0; slot < tiling_.slots(); ++slot) {
      const S count = tiling_.count_in(slot);
      for (int64_t start = 0; start < tiling_.lines_in(slot); start += sample) {
        const int64_t cell = slot * tiling_.lines() + start + begin * run;
        const S* const shifts = partials.shifts ? partials.shifts + cell : nullptr;
        kernels().add(Partials<S>{shifts, partials.firsts + cell, partials.seconds + cell, count, lines},
                      {pivots, firsts, seconds});
      }
    }
    // Leaves each channel's totals at its own index.
    for (int64_t channel = 0; run > 1 && channel < end - begin; ++channel) {
      pivots[channel] = pivots[channel * run];
      for (double* sums : {firsts, seconds}) {
        sums[channel] = std::accumulate(sums + channel * run, sums + (channel + 1) * run, 0.0);
      }
    }
    kernels().finish(job_, step, first_channel_ + begin, end - begin, {pivots, firsts, seconds});
  }

  // The job's arrays, and for every line its channel's coefficients.
  NormTile describe(NormStep step) {
    NormTile whole{job_.x, job_.other, nullptr, kept_};
    whole.parameter = job_.activation.parameter;
    if (step == NormStep::kMoments) return whole;
    const int rows = visit_norm_step(step, job_.activation, [](auto chosen) { return chosen.kCoefficients; });
    const int64_t lines = tiling_.lines();
    if (lines != channels_) spread_.resize(rows * lines);
    for (int k = 0; k < rows; ++k) {
      const S* values = &job_.coefficient<S>(k, first_channel_);
      whole.coefficients[k] = lines == channels_ ? values : spread_.data() + k * lines;
      for (int64_t line = 0; lines != channels_ && line < lines;) {
        for (int64_t c = 0; c < channels_; ++c, line += job_.inner) {
          std::fill_n(&spread_[k * lines + line], job_.inner, values[c]);
        }
      }
    }
    return whole;
  }

  const NormJob& job_;
  const int64_t first_channel_, channels_;
  const NormTiling tiling_;
  void* kept_ = nullptr;
  Buffer<S> scratch_;
  std::vector<S> spread_;
};

int64_t channels_per_block(const NormJob& job) {
  return ceil_div(NormTiling::is_by_column(job) ? kShortestBlockRun : ceil_div(kBlockElements, job.outer), job.inner);
}

// The threads usually share each pass by sample, as the neighbouring layers do, so each finds its part in its own
// cache. Past the caches, a thread takes a block of channels through both passes, and memory is read only once.
bool goes_by_blocks(const NormJob& job, Direction direction) {
  // Threads with different columns fight over the lines that each prefetches, but a few rows make too few tiles.
  if (NormTiling::is_by_column(job)) return job.outer <= kFewRows && job.channels * job.inner >= 4 * kShortestBlockRun;
  const bool shares_evenly = job.channels % thread_count() == 0 || job.channels >= 8 * thread_count();
  if (!shares_evenly || channels_per_block(job) * job.inner < kShortestBlockRun) return false;
  // Backward gains sooner: it reads two tensors twice, and a block's gradient can be kept.
  return outgrows_caches(job.numel() * size_of(job.dtype) * (direction == Direction::kBackward ? 2 : 1));
}

template <class S>
void run_passes(const NormJob& job, Direction direction) {
  const auto run_range = [&](int64_t first, int64_t end) {
    run_norm_passes(job, direction, Passes<S>(job, first, end - first));
  };
  if (!goes_by_blocks(job, direction)) return run_range(0, job.channels);
  // Blocks are made of groups, whose rows are whole batches. The last group takes the channels that are left over.
  const int64_t group = NormTiling::is_by_column(job) ? kShortestRow : 1, groups = job.channels / group;
  const auto channel_at = [&](int64_t index) { return index < groups ? index * group : job.channels; };
  const int64_t block = ceil_div(channels_per_block(job), group);
  parallel_for(groups, block, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += block) run_range(channel_at(begin), channel_at(std::min(begin + block, end)));
  });
}

}  // namespace

void run(const NormJob& job, Direction direction) {
  visit_dtype(job.dtype, [&](auto t) { run_passes<Wide<decltype(t)>>(job, direction); });
}

}  // namespace fused_residual::cpu
