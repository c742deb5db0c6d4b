// Built with AVX-512 F, BW, DQ and VL enabled.
#include <immintrin.h>

#include <algorithm>
#include <limits>

#include "kernels.h"

#define FR_ISA avx512

namespace fused_residual::cpu::avx512 {
constexpr const char* kName = "avx512";
constexpr int kRegisterBytes = 64, kParts = 2;
}  // namespace fused_residual::cpu::avx512

#include "registers.h"

namespace fused_residual::cpu::avx512 {

// min and max return their second operand if either is a NaN.
template <>
struct Ops<float> : PortableOps<float> {
  using PortableOps::load;
  using PortableOps::store;
  static constexpr bool kHasFma = true;

  static FR_INLINE R mul_add(R a, R b, R c) { return _mm512_fmadd_ps(a, b, c); }
  static FR_INLINE R at_least(R x, R bound) { return _mm512_max_ps(bound, x); }
  static FR_INLINE R at_most(R x, R bound) { return _mm512_min_ps(bound, x); }
  static FR_INLINE uint32_t to_bits(Flags<float> flags) { return _mm512_movepi32_mask((__m512i)flags); }

  static FR_INLINE R load(const uint8_t* from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load_unaligned<__m128i>(from)));
  }
  static FR_INLINE R load(const c10::BFloat16* from) {
    return (R)((Words)_mm512_cvtepu16_epi32(load_unaligned<__m256i>(from)) << 16);
  }
  static FR_INLINE R load(const c10::Half* from) { return _mm512_cvtph_ps(load_unaligned<__m256i>(from)); }

  static FR_INLINE void store(uint8_t* to, R value) {
    store_unaligned(to, _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value)));
  }
  static FR_INLINE void store(c10::BFloat16* to, R value) {
    store_unaligned(to, _mm512_cvtepi32_epi16((__m512i)(round_to_bfloat16(value) >> 16)));
  }
  static FR_INLINE void store(c10::Half* to, R value) {
    store_unaligned(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct Ops<double> : PortableOps<double> {
  static FR_INLINE R mul_add(R a, R b, R c) { return _mm512_fmadd_pd(a, b, c); }
  static FR_INLINE R at_least(R x, R bound) { return _mm512_max_pd(bound, x); }
  static FR_INLINE R at_most(R x, R bound) { return _mm512_min_pd(bound, x); }
  static FR_INLINE uint32_t to_bits(Flags<double> flags) { return _mm512_movepi64_mask((__m512i)flags); }
};

}  // namespace fused_residual::cpu::avx512

#include "loops.h"
