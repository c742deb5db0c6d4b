// The work of one thread of the BatchNorm kernels, and the launches of a job. It compiles for the host as well.
//
// A thread stays with its channels, so their coefficients sit in registers. Summing threads share nothing: each leaves
// a partial sum, and a second kernel adds those up in a fixed order, with no atomics.
#pragma once

#include "norm_grid.h"

namespace fused_residual::cuda {

inline constexpr int kSummedBatch = 2, kMappedBatch = 2;

// A pack has kChannels channels: one for each lane, or one for all.
template <class StepT, class T, int kLanes, int kChannels>
struct NormThread {
  using S = Wide<T>;
  using Lanes = Pack<T, kLanes>;
  using Coefficients = S[kChannels][StepT::kCoefficients];
  static constexpr bool kMoments = std::is_same_v<StepT, ShiftedMoments>;
  // These packs wait for memory together. It takes more of them where each brings fewer bytes.
  static constexpr int kBatch =
      (StepT::kSums ? kSummedBatch : kMappedBatch) * (kMoments ? 2 : 1) * (kLanes == 1 ? 2 : 1);

  NormJob job;
  NormGrid grid;
  Partial<S>* partials;  // [column, or channel][thread of its group]

  FR_INLINE int64_t threads() const { return grid.groups * grid.threads_per_group; }

  FR_INLINE void operator()(int64_t thread) const {
    if (thread >= threads()) return;
    const int64_t far = grid.by_neighbours.into(thread), near = thread - far * grid.neighbours();
    const int64_t group = grid.by_column ? near : far, slot = grid.by_column ? far : near;
    const int64_t column = group * (grid.by_column ? kLanes : job.inner);
    const int64_t packs = grid.fewest_packs + (slot < grid.threads_with_more);
    NormGrid::Place place = grid.first_place(column, slot);

    Coefficients coefficients;
    read_coefficients(column, place.index, coefficients);
    Pair<S> sums[kChannels] = {};
    FR_NO_UNROLL for (int64_t done = 0; done < packs; done += kBatch) {
      const int count = packs - done < kBatch ? static_cast<int>(packs - done) : kBatch;
      Lanes x[kBatch], other[kBatch];
      int64_t indices[kBatch];
      FR_UNROLL for (int k = 0; k < kBatch; ++k) {
        indices[k] = place.index;
        x[k] = Lanes::load(k < count ? job.x : nullptr, place.index);
        other[k] = Lanes::load(k < count ? job.other : nullptr, place.index);
        place = grid.next_place(place);
      }
      FR_UNROLL for (int k = 0; k < kBatch; ++k) {
        if (k == count) break;
        apply(x[k], other[k], indices[k], coefficients, sums);
        if constexpr (kMoments) {
          const int64_t before = done + k;
          if ((before & (before + 1)) == 0) recentre(elements_in(before + 1), sums, coefficients);
        }
      }
    }

    if constexpr (StepT::kSums) {
      Partial<S>* partial = partials + (grid.by_column ? column : group) * grid.threads_per_group + slot;
      FR_UNROLL for (int c = 0; c < kChannels; ++c) {
        partial[c * grid.threads_per_group] = {elements_in(packs), kMoments ? coefficients[c][kMean] : S(0),
                                               sums[c].first, sums[c].second};
      }
    }
  }

 private:
  // Of one channel.
  static FR_INLINE S elements_in(int64_t packs) { return S(packs * (kLanes / kChannels)); }

  FR_INLINE void read_coefficients(int64_t column, int64_t first_index, Coefficients& coefficients) const {
    if constexpr (kMoments) {
      const Lanes first = Lanes::load(job.x, first_index);
      FR_UNROLL for (int c = 0; c < kChannels; ++c) coefficients[c][kMean] = first.lane[c];
    } else {
      FR_UNROLL for (int c = 0; c < kChannels; ++c) {
        const int64_t channel = grid.by_inner.into(column + c);
        FR_UNROLL for (int k = 0; k < StepT::kCoefficients; ++k) coefficients[c][k] = job.coefficient<S>(k, channel);
      }
    }
  }

  FR_INLINE void apply(const Lanes& x, const Lanes& other, int64_t index, const Coefficients& coefficients,
                       Pair<S>* sums) const {
    const auto result = [&](int i) {
      return StepT::apply(S(x.lane[i]), S(other.lane[i]), coefficients[i % kChannels], S(job.activation.parameter));
    };
    if constexpr (StepT::kSums) {
      FR_UNROLL for (int c = 0; c < kChannels; ++c) {
        Pair<S> over_pack = result(c);
        FR_UNROLL for (int i = kChannels; i < kLanes; ++i) over_pack = over_pack + result(i);
        sums[c] = sums[c] + over_pack;
      }
    } else {
      Lanes out;
      FR_UNROLL for (int i = 0; i < kLanes; ++i) out.lane[i] = result(i);
      out.store(job.out, index);
    }
  }

  // The first shift is one element, which may be an outlier. Each time the sums have doubled in length, it moves to
  // their mean.
  static FR_INLINE void recentre(S count, Pair<S>* sums, Coefficients& coefficients) {
    FR_UNROLL for (int c = 0; c < kChannels; ++c) {
      S& shift = coefficients[c][kMean];
      const S mean = shift + divide(sums[c].first, count);
      sums[c] = Partial<S>{count, shift, sums[c].first, sums[c].second}.about(mean);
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
      constexpr int kLanes = kPackLanes<T>;
      if (grid.lanes == 1) {
        launcher.threads(NormThread<decltype(step), T, 1, 1>{job, grid, partials});
      } else if (grid.by_column) {
        launcher.threads(NormThread<decltype(step), T, kLanes, kLanes>{job, grid, partials});
      } else {
        launcher.threads(NormThread<decltype(step), T, kLanes, 1>{job, grid, partials});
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
