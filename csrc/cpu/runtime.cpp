// What the CPU kernels take from torch: its choice of instruction set, and its threads.
#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include "kernels.h"

namespace fused_residual::cpu {

const Kernels& kernels() {
#ifdef __x86_64__
  static const Kernels& chosen = []() -> const Kernels& {
    // torch obeys ATEN_CPU_CAPABILITY even where the CPU cannot.
    const std::string wanted = at::get_cpu_capability();
    const bool has_avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (wanted == "AVX512" && has_avx512) return avx512::kKernels;
    if ((wanted == "AVX512" || wanted == "AVX2") && has_avx2) return avx2::kKernels;
    return portable::kKernels;
  }();
  return chosen;
#else
  return portable::kKernels;
#endif
}

int thread_count() { return at::get_num_threads(); }

// An upper bound on a thread's share of the caches. What the system reports can be that of a whole shared host.
bool outgrows_caches(int64_t bytes) { return bytes >= std::max(thread_count(), 2) * (int64_t{8} << 20); }

void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work) {
  if (count <= grain) return work(0, count);
  at::parallel_for(0, count, grain, work);
}

}  // namespace fused_residual::cpu
