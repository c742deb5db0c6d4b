// Runs a per-thread body on the current stream of the current device.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <climits>

#include "pack.h"

namespace fused_residual::cuda {

// __grid_constant__ lets a body index its arrays where they are, without a copy in local memory. Asking for just
// one block per multiprocessor keeps ptxas from spilling registers to fit more.
template <class Body>
__global__ void __launch_bounds__(kThreadsPerBlock, 1) run_threads(const __grid_constant__ Body body) {
  body(int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x);
}

template <class Body>
void launch(void (*kernel)(Body), int64_t blocks, const Body& body) {
  TORCH_CHECK(blocks <= INT_MAX, "fused_residual: the tensor is too large for one CUDA launch");
  kernel<<<static_cast<unsigned>(blocks), kThreadsPerBlock, 0, c10::cuda::getCurrentCUDAStream()>>>(body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <class Body>
void launch_threads(const Body& body) {
  launch(run_threads<Body>, ceil_div(body.threads(), kThreadsPerBlock), body);
}

}  // namespace fused_residual::cuda
