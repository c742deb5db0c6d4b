// 128-bit vectors, which every 64-bit CPU has: NEON on Arm, SSE2 on x86.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include <algorithm>
#include <limits>

#include "kernels.h"

#define FR_ISA portable

namespace fused_residual::cpu::portable {
constexpr const char* kName = "portable";
constexpr int kRegisterBytes = 16;
}  // namespace fused_residual::cpu::portable

#include "registers.h"

#ifdef __aarch64__
namespace fused_residual::cpu::portable {

template <>
struct Ops<float> : PortableOps<float> {
  using PortableOps::load;
  using PortableOps::store;

  // Written lane by lane, a multiply-add stays scalar where the compiler can take the lanes apart outside a loop.
  static FR_INLINE R mul_add(R a, R b, R c) { return vfmaq_f32(c, a, b); }
  static FR_INLINE R load(const c10::Half* from) { return vcvt_f32_f16(load_unaligned<float16x4_t>(from)); }
  static FR_INLINE void store(c10::Half* to, R value) { store_unaligned(to, vcvt_f16_f32(value)); }
};

template <>
struct Ops<double> : PortableOps<double> {
  static FR_INLINE R mul_add(R a, R b, R c) { return vfmaq_f64(c, a, b); }
};

}  // namespace fused_residual::cpu::portable
#endif

#include "loops.h"
