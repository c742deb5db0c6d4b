// The work of one thread of the BatchNorm kernels, and the launches of a job. It compiles for the host as well.
//
// A thread stays with its channels, so their coefficients sit in registers. Summing threads share nothing: each leaves
// a partial sum, and a second kernel adds those up in a fixed order, with no atomics.
#pragma once

#include "norm_grid.h"

namespace fused_residual::cuda {

template <class StepT, class T, int kLanes>
struct NormThread {
  using S = Wide<T>;
  using Lanes = Pack<T, kLanes>;
  static constexpr bool kMoments = std::is_same_v<StepT, ShiftedMoments>;

  NormJob job;
  NormGrid grid;
  Partial<S>* partials;  // [column, or channel][thread of its group]

  FR_INLINE int64_t threads() const { return grid.groups * grid.threads_per_group; }

  FR_INLINE void operator()(int64_t thread) const {
    if (thread >= threads()) return;
    const int64_t far = grid.by_neighbours.into(thread), near = thread - far * grid.neighbours();
    const int64_t group = grid.by_column ? near : far, slot = grid.by_column ? far : near;
    const int64_t column = group * (grid.by_column ? kLanes : job.inner);

    // `position` counts within a run of adjacent packs.
    const int64_t sample = job.channels * job.inner, first_sample = grid.by_run.into(slot);
    int64_t position = slot - first_sample * grid.run;
    int64_t index = first_sample * sample + column + position * kLanes;

    S coefficients[kLanes][StepT::kCoefficients];
    if constexpr (kMoments) {
      const Lanes first = Lanes::load(job.x, index);
      FR_UNROLL for (int i = 0; i < kLanes; ++i) coefficients[i][kMean] =
          select(grid.by_column, S(first.lane[i]), S(first.lane[0]));
    } else {
      FR_UNROLL for (int i = 0; i < kLanes; ++i) {
        const int64_t channel = grid.by_inner.into(column + i);
        FR_UNROLL for (int k = 0; k < StepT::kCoefficients; ++k) coefficients[i][k] = job.coefficient<S>(k, channel);
      }
    }

    const S parameter = job.activation.parameter;
    const int64_t packs = grid.fewest_packs + (slot < grid.threads_with_more);
    Pair<S> sums[kLanes] = {};
    Lanes next_x = Lanes::load(job.x, index), next_other = Lanes::load(job.other, index);
    FR_NO_UNROLL for (int64_t done = 1; done <= packs; ++done) {
      const Lanes x = next_x, other = next_other;
      const int64_t here = index;
      index += grid.index_step;
      position += grid.position_step;
      if (position >= grid.run) {
        position -= grid.run;
        index += sample - grid.run * kLanes;
      }
      // The next loads are under way while this pack is computed.
      if (done < packs) {
        next_x = Lanes::load(job.x, index);
        next_other = Lanes::load(job.other, index);
      }
      Lanes out;
      FR_UNROLL for (int i = 0; i < kLanes; ++i) {
        const auto result = StepT::apply(S(x.lane[i]), S(other.lane[i]), coefficients[i], parameter);
        if constexpr (StepT::kSums) {
          sums[i] = sums[i] + result;
        } else {
          out.lane[i] = result;
        }
      }
      if constexpr (!StepT::kSums) out.store(job.out, here);
      if constexpr (kMoments) {
        if ((done & (done - 1)) == 0) recentre(S(done), sums, coefficients);
      }
    }

    if constexpr (StepT::kSums) {
      Partial<S>* partial = partials + (grid.by_column ? column : group) * grid.threads_per_group + slot;
      if (!grid.by_column) {
        FR_UNROLL for (int i = 1; i < kLanes; ++i) sums[0] = sums[0] + sums[i];
      }
      FR_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i > 0 && !grid.by_column) break;
        partial[i * grid.threads_per_group] = {S(grid.by_column ? packs : packs * kLanes),
                                               kMoments ? coefficients[i][kMean] : S(0), sums[i].first, sums[i].second};
      }
    }
  }

  // The first shift is one element, which may be an outlier. Each time the sums have doubled in length, it moves to
  // their mean. The lanes of a plane share theirs.
  FR_INLINE void recentre(S count, Pair<S>* sums, S (*coefficients)[StepT::kCoefficients]) const {
    S over_lanes = 0;
    FR_UNROLL for (int i = 0; i < kLanes; ++i) over_lanes += sums[i].first;
    FR_UNROLL for (int i = 0; i < kLanes; ++i) {
      S& shift = coefficients[i][kMean];
      const S mean = shift + divide(select(grid.by_column, sums[i].first, over_lanes / kLanes), count);
      sums[i] = Partial<S>{count, shift, sums[i].first, sums[i].second}.about(mean);
      shift = mean;
    }
  }
};

// One block per channel: each thread takes a `share`, the block adds the shares up, and one thread calls `finish`.
template <class S>
struct ChannelTotal {
  NormJob job;
  NormStep step;
  const Partial<S>* partials;
  int64_t per_channel;

  FR_INLINE double pivot(int64_t channel) const { return partials[channel * per_channel].shift; }

  FR_INLINE Pair<double> share(int64_t channel, int thread) const {
    Pair<double> total{};
    for (int64_t i = thread; i < per_channel; i += kThreadsPerBlock) {
      total = total + partials[channel * per_channel + i].about(pivot(channel));
    }
    return total;
  }

  FR_INLINE void finish(int64_t channel, Pair<double> total) const {
    job.finish<S>(step, channel, pivot(channel), total);
  }
};

template <class S>
struct RunningStatisticsThread {
  NormJob job;

  FR_INLINE int64_t threads() const { return job.channels; }
  FR_INLINE void operator()(int64_t thread) const {
    if (thread < threads()) job.use_running_statistics<S>(thread);
  }
};

// A Launcher has `threads(body)`, `channels(total)` and `allocate(bytes)`, which returns an owning pointer.
template <class T, class Launcher>
struct NormPasses {
  using S = Wide<T>;
  const NormJob& job;
  Launcher launcher;

  void use_running_statistics() { launcher.threads(RunningStatisticsThread<S>{job}); }

  void map(NormStep step) { launch(step, NormGrid(job, false), nullptr); }

  void sum(NormStep step) {
    const NormGrid grid(job, true);
    const int64_t per_channel = grid.partials_per_channel(job);
    const auto scratch = launcher.allocate(job.channels * per_channel * sizeof(Partial<S>));
    auto* partials = reinterpret_cast<Partial<S>*>(scratch.get());
    launch(step, grid, partials);
    launcher.channels(ChannelTotal<S>{job, step, partials, per_channel});
  }

  void launch(NormStep which, const NormGrid& grid, Partial<S>* partials) {
    visit_norm_step(which, job.activation, [&](auto step) {
      if (grid.lanes == 1) {
        launcher.threads(NormThread<decltype(step), T, 1>{job, grid, partials});
      } else {
        launcher.threads(NormThread<decltype(step), T, kPackLanes<T>>{job, grid, partials});
      }
    });
  }
};

template <class Launcher>
void plan(const NormJob& job, Direction direction, Launcher launcher) {
  visit_dtype(job.dtype,
              [&](auto t) { run_norm_passes(job, direction, NormPasses<decltype(t), Launcher>{job, launcher}); });
}

}  // namespace fused_residual::cuda
