// Stands in for csrc/cpu/runtime.cpp, so that the kernels of instruction set CHECKED_ISA run without libtorch.
#include "../../csrc/cpu/kernels.h"

namespace fused_residual::cpu {

const Kernels& kernels() { return CHECKED_ISA::kKernels; }

int thread_count() { return 2; }

// Some of the checks' sizes, so that both kinds of store and both ways of sharing out a norm are reached.
bool outgrows_caches(int64_t bytes) { return bytes > 2048; }

void parallel_for(int64_t count, int64_t, c10::function_ref<void(int64_t, int64_t)> work) {
  if (count > 1) work(count / 2, count);
  work(0, count > 1 ? count / 2 : count);
}

}  // namespace fused_residual::cpu
