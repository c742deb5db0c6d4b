// The work of one thread of the BatchNorm kernels, and the grids that cover a job. It compiles for the host as well.
//
// A thread stays with its channels, so their coefficients sit in registers. Summing threads share nothing: each leaves
// a partial sum, and a second kernel adds those up in a fixed order, with no atomics.
#pragma once

#include <algorithm>

#include "../norm.h"
#include "pack.h"

namespace fused_residual::cuda {

// Summing uses few threads, to keep the partial sums small beside the data.
inline constexpr int64_t kSummingThreads = 1 << 17, kMappingThreads = 1 << 20;
inline constexpr int64_t kFewestSummedPacks = 16, kFewestMappedPacks = 4;

// The threads of a group share its packs: a group is a channel, or with inner == 1 one pack of channels.
struct NormGrid {
  int lanes;
  bool by_column;
  int64_t groups, packs_per_group, threads_per_group;

  NormGrid(const NormJob& job, bool sums) : by_column(job.inner == 1) {
    lanes = kPackBytes / size_of(job.dtype);
    const bool aligned = is_pack_aligned(job.x) && is_pack_aligned(job.other) && is_pack_aligned(job.out);
    if (!aligned || (by_column ? job.channels : job.inner) % lanes != 0) lanes = 1;
    groups = by_column ? job.channels / lanes : job.channels;
    packs_per_group = by_column ? job.outer : job.outer * job.inner / lanes;
    const int64_t wanted = ceil_div(packs_per_group, sums ? kFewestSummedPacks : kFewestMappedPacks);
    threads_per_group = std::min(wanted, ceil_div(sums ? kSummingThreads : kMappingThreads, groups));
    // Whole warps on one plane read whole cache lines.
    if (!by_column) threads_per_group = std::min(ceil_div(threads_per_group, 32) * 32, packs_per_group);
  }
};

template <class StepT, class T, int kLanes>
struct NormThread {
  using S = Wide<T>;
  using Lanes = Pack<T, kLanes>;
  static constexpr bool kMoments = std::is_same_v<StepT, ShiftedMoments>;

  NormJob job;
  NormGrid grid;
  Partial<S>* partials;  // [channel][thread of its group]

  FR_INLINE int64_t threads() const { return grid.groups * grid.threads_per_group; }

  FR_INLINE void operator()(int64_t thread) const {
    if (thread >= threads()) return;
    // Neighbouring threads touch neighbouring memory.
    const int64_t slot = grid.by_column ? thread / grid.groups : thread % grid.threads_per_group;
    const int64_t channel = grid.by_column ? thread % grid.groups * kLanes : thread / grid.threads_per_group;
    const int channel_step = grid.by_column ? 1 : 0;

    // Walks the group's packs without dividing: `position` counts within a run of adjacent packs.
    const int64_t run = grid.by_column ? 1 : job.inner / kLanes, sample = job.channels * job.inner;
    const int64_t position_step = grid.threads_per_group % run;
    const int64_t index_step = grid.threads_per_group / run * sample + position_step * kLanes;
    int64_t position = slot % run;
    int64_t index = slot / run * sample + channel * job.inner + position * kLanes;

    S coefficients[kLanes][StepT::kCoefficients];
    if constexpr (kMoments) {
      const Lanes first = Lanes::load(job.x, index);
      FR_UNROLL for (int i = 0; i < kLanes; ++i) coefficients[i][kMean] =
          select(grid.by_column, S(first.lane[i]), S(first.lane[0]));
    } else {
      FR_UNROLL for (int i = 0; i < kLanes; ++i) {
        FR_UNROLL for (int k = 0; k < StepT::kCoefficients; ++k) {
          coefficients[i][k] = job.coefficient<S>(k, channel + i * channel_step);
        }
      }
    }

    const S parameter = job.activation.parameter;
    const int64_t packs = ceil_div(grid.packs_per_group - slot, grid.threads_per_group);
    Pair<S> sums[kLanes] = {};
    Lanes next_x = Lanes::load(job.x, index), next_other = Lanes::load(job.other, index);
    FR_NO_UNROLL for (int64_t left = packs; left > 0; --left) {
      const Lanes x = next_x, other = next_other;
      const int64_t here = index;
      index += index_step;
      position += position_step;
      if (position >= run) {
        position -= run;
        index += sample - run * kLanes;
      }
      // The next loads are under way while this pack is computed.
      if (left > 1) {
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
    }

    if constexpr (StepT::kSums) {
      Partial<S>* partial = partials + channel * grid.threads_per_group + slot;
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
    const auto scratch = launcher.allocate(job.channels * grid.threads_per_group * sizeof(Partial<S>));
    auto* partials = reinterpret_cast<Partial<S>*>(scratch.get());
    launch(step, grid, partials);
    launcher.channels(ChannelTotal<S>{job, step, partials, grid.threads_per_group});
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
