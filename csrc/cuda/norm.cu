#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <cub/block/block_reduce.cuh>

#include "launch.cuh"
#include "norm.h"

namespace fused_residual::cuda {
namespace {

template <class S>
__global__ void __launch_bounds__(kThreadsPerBlock) total_channels(const __grid_constant__ ChannelTotal<S> body) {
  using Reduce = cub::BlockReduce<Pair<double>, kThreadsPerBlock>;
  __shared__ typename Reduce::TempStorage storage;
  const Pair<double> total = Reduce(storage).Sum(body.share(blockIdx.x, threadIdx.x));
  if (threadIdx.x == 0) body.finish(blockIdx.x, total);
}

struct StreamLauncher {
  template <class Body>
  void threads(const Body& body) const {
    launch_threads(body);
  }

  template <class S>
  void channels(const ChannelTotal<S>& body) const {
    launch(total_channels<S>, body.job.channels, body);
  }

  // torch's allocator reuses a block only in stream order, so it may be freed as soon as the kernels are queued.
  c10::DataPtr allocate(size_t bytes) const { return c10::cuda::CUDACachingAllocator::get()->allocate(bytes); }
};

}  // namespace

void run(const NormJob& job, Direction direction, int device) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  plan(job, direction, StreamLauncher{});
}

}  // namespace fused_residual::cuda
