// Shares out one pass of a BatchNorm job among threads.
#pragma once

#include <algorithm>

#include "../norm.h"
#include "divisor.h"
#include "pack.h"

namespace fused_residual::cuda {

struct GridLimits {
  int64_t most_threads, fewest_packs;
};

// Summing uses few threads, to keep the partial sums small beside the data. By column, each leaves one per lane.
inline constexpr GridLimits kSummingPlanes{1 << 17, 8};
inline constexpr GridLimits kSummingColumns{1 << 16, 16};
inline constexpr GridLimits kMappingPlanes{1 << 20, 4};
inline constexpr GridLimits kMappingColumns{1 << 20, 4};

// The threads of a group share its packs. By plane, a group is a channel. By column, it is one pack's place in every
// sample, and each lane may have a channel of its own.
struct NormGrid {
  int lanes;
  bool by_column;
  int64_t groups, threads_per_group;
  int64_t sample, run;  // the elements of a sample, and how many of a group's packs are adjacent
  // Dividing is slow on a GPU, so these are worked out before the launch.
  int64_t fewest_packs, threads_with_more, position_step, index_step, gap;
  Divisor by_neighbours, by_run, by_inner;

  NormGrid(const NormJob& job, bool sums) : sample(job.channels * job.inner) {
    const bool aligned = is_pack_aligned(job.x) && is_pack_aligned(job.other) && is_pack_aligned(job.out);
    lanes = aligned ? kPackBytes / size_of(job.dtype) : 1;
    // Packs do not divide a plane of 7x7, but they usually divide the sample. Few samples would make many partial sums.
    by_column = job.inner == 1 || (job.inner % lanes != 0 && sample % lanes == 0 && job.outer >= (sums ? 16 : 4));
    if ((by_column ? sample : job.inner) % lanes != 0) lanes = 1;
    groups = by_column ? sample / lanes : job.channels;
    run = by_column ? 1 : job.inner / lanes;

    const GridLimits limits =
        sums ? (by_column ? kSummingColumns : kSummingPlanes) : (by_column ? kMappingColumns : kMappingPlanes);
    // Whole warps on one plane read whole cache lines.
    const int64_t packs = job.outer * run, team = by_column ? 1 : 32;
    const int64_t most_teams = std::max<int64_t>(limits.most_threads / (groups * team), 1);
    threads_per_group = std::min(std::min(ceil_div(packs, limits.fewest_packs * team), most_teams) * team, packs);

    fewest_packs = packs / threads_per_group;
    threads_with_more = packs % threads_per_group;
    position_step = threads_per_group % run;
    index_step = threads_per_group / run * sample + position_step * lanes;
    gap = sample - run * lanes;
    by_neighbours = Divisor(neighbours());
    by_run = Divisor(run);
    by_inner = Divisor(job.inner);
  }

  // Where a pack is: in the tensor, and within its run.
  struct Place {
    int64_t index, position;
  };

  FR_INLINE Place first_place(int64_t column, int64_t slot) const {
    const int64_t first_sample = by_run.into(slot), position = slot - first_sample * run;
    return {first_sample * sample + column + position * lanes, position};
  }

  FR_INLINE Place next_place(Place place) const {
    const Place next{place.index + index_step, place.position + position_step};
    return next.position < run ? next : Place{next.index + gap, next.position - run};
  }

  // This many threads in a row touch neighbouring memory.
  FR_INLINE int64_t neighbours() const { return by_column ? groups : threads_per_group; }
  int64_t partials_per_channel(const NormJob& job) const { return threads_per_group * (by_column ? job.inner : 1); }
};

}  // namespace fused_residual::cuda
