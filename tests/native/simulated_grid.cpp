// Stands in for the CPU kernels: runs every thread of the grid that CUDA would launch, the idle ones too.
#include <memory>

#include "../../csrc/cpu/kernels.h"
#include "../../csrc/cuda/elementwise.h"
#include "../../csrc/cuda/norm.h"

using namespace fused_residual;

namespace {

struct HostLauncher {
  // Backwards, since no thread may count on another having run.
  template <class Body>
  void threads(const Body& body) const {
    const int64_t launched = ceil_div(body.threads(), cuda::kThreadsPerBlock) * cuda::kThreadsPerBlock;
    for (int64_t thread = launched - 1; thread >= 0; --thread) body(thread);
  }

  template <class S>
  void channels(const cuda::ChannelTotal<S>& body) const {
    for (int64_t channel = 0; channel < body.job.channels; ++channel) {
      Pair<double> total{};
      for (int thread = 0; thread < cuda::kThreadsPerBlock; ++thread) total = total + body.share(channel, thread);
      body.finish(channel, total);
    }
  }

  std::unique_ptr<char[]> allocate(size_t bytes) const { return std::unique_ptr<char[]>(new char[bytes]); }
};

}  // namespace

void cpu::run(const ElementwiseJob& job) {
  cuda::plan(job, [](const auto& body) { HostLauncher().threads(body); });
}

void cpu::run(const NormJob& job, Direction direction) { cuda::plan(job, direction, HostLauncher()); }

// Shows in build_info() that this file won at link time.
const cpu::Kernels& cpu::kernels() {
  static const Kernels kNone{"simulated_grid"};
  return kNone;
}
