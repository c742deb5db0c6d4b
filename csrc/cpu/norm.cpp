// The passes of a BatchNorm job. Partial sums are added in a fixed order, so results do not depend on the number of
// threads.
#include <memory>

#include "norm_tiling.h"

namespace fused_residual::cpu {
namespace {

constexpr int64_t kGrainCells = 4096, kFinishCells = 16;  // finishing a channel takes as long as adding this many
constexpr int64_t kBlockElements = 1 << 15;               // enough to make the cost of starting a block small
constexpr int64_t kCachedElements = 1 << 21;

// The passes over a range of channels.
template <class S>
class Passes {
 public:
  Passes(const NormJob& job, int64_t first_channel, int64_t channels)
      : job_(job), first_channel_(first_channel), channels_(channels), tiling_(job, first_channel, channels) {}

  void use_running_statistics() const {
    for (int64_t channel = 0; channel < channels_; ++channel) job_.use_running_statistics<S>(first_channel_ + channel);
  }

  void map(NormStep step) {
    // A leaky ReLU of slope 1 passes on what the summing step left.
    const Activation activation = out_holds_gradient_ ? activation_of<LeakyRelu>(1) : job_.activation;
    const NormKernel kernel = kernels().norm(job_.dtype, step, activation, tiling_.by_column());
    const NormTile whole = describe(step, activation, out_holds_gradient_ ? job_.out : job_.other, job_.out);
    tiling_.for_each_tile<S>(whole, [&](NormTile& tile, int64_t, int64_t) { kernel(tile); });
  }

  void sum(NormStep step) {
    // In cache, storing the activation's gradient is cheaper than computing it twice. 16 bits would round it.
    out_holds_gradient_ = step == NormStep::kGradientSums && job_.out && !has_two_slopes(job_.activation) &&
                          size_of(job_.dtype) == sizeof(S) && job_.count() * channels_ <= kCachedElements;
    const NormKernel kernel = kernels().norm(job_.dtype, step, job_.activation, tiling_.by_column());
    const int64_t cells = tiling_.slots() * tiling_.lines();
    // Left uninitialised, so that each part is first touched by the thread that fills it.
    const std::unique_ptr<S[]> storage(new S[3 * cells]);
    const Cells partials{storage.get(), storage.get() + cells, storage.get() + 2 * cells};
    const NormTile whole = describe(step, job_.activation, job_.other, out_holds_gradient_ ? job_.out : nullptr);
    tiling_.for_each_tile<S>(whole, [&](NormTile& tile, int64_t slot, int64_t line) {
      const int64_t cell = slot * tiling_.lines() + line;
      tile.sums[0] = partials.firsts + cell;
      tile.sums[1] = partials.seconds + cell;
      std::fill_n(partials.shifts + cell, lines_of(tile), S(0));
      if (step == NormStep::kMoments) choose_shifts(kernel, tile, partials.shifts + cell);
      kernel(tile);
    });
    parallel_for(channels_, ceil_div(kGrainCells, cells / channels_ + kFinishCells),
                 [&](int64_t begin, int64_t end) { finish_channels(step, partials, begin, end); });
  }

 private:
  struct Cells {
    S *shifts, *firsts, *seconds;
  };

  int64_t lines_of(const NormTile& tile) const { return tiling_.by_column() ? tile.width : tile.planes; }

  // A shift is the mean of an eighth of the tile. Being part of the data, that is never far from the whole's mean,
  // measured in the whole's deviation.
  void choose_shifts(NormKernel moments, NormTile& tile, S* shifts) const {
    tile.coefficients[kMean] = shifts;
    NormTile sample = tile;
    sample.rows = ceil_div(tile.rows, 8);
    if (!tiling_.by_column() && tile.rows < 8) sample.width = std::max(tile.width * tile.rows / 8, kShortestRow);
    moments(sample);
    const S share = S(1) / (sample.rows * (tiling_.by_column() ? 1 : sample.width));
    const int64_t lines = lines_of(tile);
#pragma omp simd
    for (int64_t line = 0; line < lines; ++line) shifts[line] = static_cast<S*>(tile.sums[0])[line] * share;
  }

  void finish_channels(NormStep step, const Cells& partials, int64_t begin, int64_t end) const {
    const int64_t run = tiling_.run(), sample = channels_ * run, lines = (end - begin) * run;
    std::vector<double> storage(3 * lines);
    double *const pivots = storage.data(), *const firsts = pivots + lines, *const seconds = firsts + lines;
    for (int64_t c = begin; c < end; ++c) std::fill_n(&pivots[(c - begin) * run], run, partials.shifts[c * run]);
    for (int64_t slot = 0; slot < tiling_.slots(); ++slot) {
      const S count = tiling_.count_in(slot);
      for (int64_t start = 0; start < tiling_.lines_in(slot); start += sample) {
        const int64_t first_cell = slot * tiling_.lines() + start + begin * run;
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
      for (const int64_t last = line + run; line < last; ++line) {
        total = total + Pair<double>{firsts[line], seconds[line]};
      }
      job_.finish<S>(step, first_channel_ + channel, pivots[line - 1], total);
    }
  }

  // The job's arrays, and for every line its channel's coefficients.
  NormTile describe(NormStep step, const Activation& activation, const void* other, void* out) {
    NormTile whole{job_.x, other, out};
    whole.parameter = activation.parameter;
    if (step == NormStep::kMoments) return whole;
    const int rows = visit_norm_step(step, activation, [](auto chosen) { return chosen.kCoefficients; });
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
  bool out_holds_gradient_ = false;
  std::vector<S> spread_;
};

// Where it can, a thread takes a block of channels through all passes: the block is still in cache for the second, and
// no thread waits for another. Otherwise the threads share each pass.
template <class S>
void run_passes(const NormJob& job, Direction direction) {
  const auto run_range = [&](int64_t first, int64_t count) {
    run_norm_passes(job, direction, Passes<S>(job, first, count));
  };
  const bool shares_evenly = job.channels % thread_count() == 0 || job.channels >= 8 * thread_count();
  // Threads that took different columns would fight over the lines that each prefetches.
  if (NormTiling::is_by_column(job) || !shares_evenly) return run_range(0, job.channels);
  const int64_t block = ceil_div(kBlockElements, job.outer * job.inner);
  parallel_for(job.channels, block, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += block) run_range(begin, std::min(block, end - begin));
  });
}

}  // namespace

void run(const NormJob& job, Direction direction) {
  visit_dtype(job.dtype, [&](auto t) { run_passes<Wide<decltype(t)>>(job, direction); });
}

}  // namespace fused_residual::cpu
