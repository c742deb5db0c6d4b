#include <c10/cuda/CUDAGuard.h>

#include "elementwise.h"
#include "launch.cuh"

namespace fused_residual::cuda {

void run(const ElementwiseJob& job, int device) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  plan(job, [](const auto& body) { launch_threads(body); });
}

}  // namespace fused_residual::cuda
