// 128-bit vectors, which every 64-bit CPU has: NEON on Arm, SSE2 on x86.
#include <algorithm>
#include <limits>

#include "kernels.h"

#define FR_ISA portable

namespace fused_residual::cpu::portable {
constexpr const char* kName = "portable";
constexpr int kRegisterBytes = 16;
}  // namespace fused_residual::cpu::portable

#include "loops.h"
