// Built with AVX-512 F, BW, DQ and VL enabled.
#include <immintrin.h>

#include <algorithm>
#include <limits>

#include "kernels.h"

#define FR_ISA avx512

namespace fused_residual::cpu::avx512 {
constexpr const char* kName = "avx512";
constexpr int kRegisterBytes = 64;
}  // namespace fused_residual::cpu::avx512

#include "registers.h"

namespace fused_residual::cpu::avx512 {

// min and max return their second operand if either is a NaN.
template <>
struct Ops<float> : PortableOps<float> {
  using PortableOps::load;
  using PortableOps::store;
  using PortableOps::store_two;
  static constexpr bool kHasFma = true;

  static FR_INLINE R mul_add(R a, R b, R c) { return _mm512_fmadd_ps(a, b, c); }
  static FR_INLINE R at_least(R x, R bound) { return _mm512_max_ps(bound, x); }
  static FR_INLINE R at_most(R x, R bound) { return _mm512_min_ps(bound, x); }
  static FR_INLINE uint32_t to_bits(Flags<float> flags) { return _mm512_movepi32_mask((__m512i)flags); }

  static FR_INLINE R load(const uint8_t* from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load_unaligned<__m128i>(from)));
  }
  static FR_INLINE R load(const c10::BFloat16* from) {
    const Words sources = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    const __m512i halves = _mm512_castsi256_si512(load_unaligned<__m256i>(from));
    return (R)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)sources, halves);
  }
  static FR_INLINE R load(const c10::Half* from) { return _mm512_cvtph_ps(load_unaligned<__m256i>(from)); }

  static FR_INLINE void store(uint8_t* to, R value) {
    store_unaligned(to, _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value)));
  }
  static FR_INLINE void stream(void* to, R value) { _mm512_stream_ps(static_cast<float*>(to), value); }
  static FR_INLINE void store(c10::Half* to, R value) {
    store_unaligned(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  // round_to_bfloat16, with masks.
  static FR_INLINE __m512i rounded(R value) {
    const __m512i bits = (__m512i)value;
    const __m512i below_half = _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000), _mm512_cmpord_ps_mask(value, value),
                                                     bits, _mm512_set1_epi32(0x7fff));
    return _mm512_mask_add_epi32(below_half, _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000)), below_half,
                                 _mm512_set1_epi32(1));
  }
  template <class>
  static FR_INLINE void store_two(c10::BFloat16* to, R low, R high) {
#ifdef __AVX512F__  // not with emulated intrinsics
    // The CPU's own rounding, where it has one, flushes denormals. Volatile keeps it from running ahead of the test.
    constexpr int kDenormal = 0x20;
    const bool has_no_denormal =
        _kortestz_mask16_u8(_mm512_fpclass_ps_mask(low, kDenormal), _mm512_fpclass_ps_mask(high, kDenormal));
    if (has_no_denormal && __builtin_cpu_supports("avx512bf16")) [[likely]] {
      __m512i narrowed;
      asm volatile("vcvtne2ps2bf16 %2, %1, %0" : "=v"(narrowed) : "v"(high), "v"(low));
      return store_unaligned(to, narrowed);
    }
#endif
    const Words upper_halves = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x30001;
    store_unaligned(to, _mm512_permutex2var_epi16(rounded(low), (__m512i)upper_halves, rounded(high)));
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
