// Shares out one pass of a BatchNorm job among threads.
#pragma once

#include <algorithm>

#include "../norm.h"
#include "divisor.h"
#include "pack.h"

namespace fused_residual::cuda {

// Summing uses few threads, to keep the partial sums small beside the data.
inline constexpr int64_t kSummingThreads = 1 << 17, kMappingThreads = 1 << 20;
inline constexpr int64_t kFewestSummedPacks = 16, kFewestMappedPacks = 4;

// The threads of a group share its packs. By plane, a group is a channel. By column, it is one pack's place in every
// sample, and each lane may have a channel of its own.
struct NormGrid {
  int lanes;
  bool by_column;
  int64_t groups, threads_per_group;
  int64_t run;  // how many of a group's packs are adjacent
  // Dividing is slow on a GPU, so these are worked out before the launch.
  int64_t fewest_packs, threads_with_more, position_step, index_step;
  Divisor by_neighbours, by_run, by_inner;

  NormGrid(const NormJob& job, bool sums) {
    const int64_t sample = job.channels * job.inner, wanted_packs = sums ? kFewestSummedPacks : kFewestMappedPacks;
    const bool aligned = is_pack_aligned(job.x) && is_pack_aligned(job.other) && is_pack_aligned(job.out);
    lanes = aligned ? kPackBytes / size_of(job.dtype) : 1;
    // Packs do not divide a plane of 7x7, but they usually divide the sample. Few samples would make many partial sums.
    by_column = job.inner == 1 || (job.inner % lanes != 0 && sample % lanes == 0 && job.outer >= wanted_packs);
    if ((by_column ? sample : job.inner) % lanes != 0) lanes = 1;
    groups = by_column ? sample / lanes : job.channels;
    run = by_column ? 1 : job.inner / lanes;

    const int64_t packs = job.outer * run;
    threads_per_group =
        std::min(ceil_div(packs, wanted_packs), ceil_div(sums ? kSummingThreads : kMappingThreads, groups));
    // Whole warps on one plane read whole cache lines.
    if (!by_column) threads_per_group = std::min(ceil_div(threads_per_group, 32) * 32, packs);

    fewest_packs = packs / threads_per_group;
    threads_with_more = packs % threads_per_group;
    position_step = threads_per_group % run;
    index_step = threads_per_group / run * sample + position_step * lanes;
    by_neighbours = Divisor(neighbours());
    by_run = Divisor(run);
    by_inner = Divisor(job.inner);
  }

  // This many threads in a row touch neighbouring memory.
  FR_INLINE int64_t neighbours() const { return by_column ? groups : threads_per_group; }
  int64_t partials_per_channel(const NormJob& job) const { return threads_per_group * (by_column ? job.inner : 1); }
};

}  // namespace fused_residual::cuda
