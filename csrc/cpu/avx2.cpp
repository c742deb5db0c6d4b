// Built with AVX2, FMA and F16C enabled.
#include <immintrin.h>

#include <algorithm>
#include <limits>

#include "kernels.h"

#define FR_ISA avx2

namespace fused_residual::cpu::avx2 {
constexpr const char* kName = "avx2";
constexpr int kRegisterBytes = 32;
}  // namespace fused_residual::cpu::avx2

#include "registers.h"

namespace fused_residual::cpu::avx2 {

// min and max return their second operand if either is a NaN.
template <>
struct Ops<float> : PortableOps<float> {
  using PortableOps::load;
  using PortableOps::store;
  using PortableOps::store_two;
  static constexpr bool kHasFma = true;

  static FR_INLINE R mul_add(R a, R b, R c) { return _mm256_fmadd_ps(a, b, c); }
  static FR_INLINE R at_least(R x, R bound) { return _mm256_max_ps(bound, x); }
  static FR_INLINE R at_most(R x, R bound) { return _mm256_min_ps(bound, x); }
  static FR_INLINE uint32_t to_bits(Flags<float> flags) { return _mm256_movemask_ps((R)flags); }

  static FR_INLINE R load(const uint8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_unaligned<int64_t>(from))));
  }
  static FR_INLINE R load(const c10::BFloat16* from) {
    const Words upper_halves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    return (R)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_unaligned<__m128i>(from)), (__m256i)upper_halves);
  }
  static FR_INLINE R load(const c10::Half* from) { return _mm256_cvtph_ps(load_unaligned<__m128i>(from)); }

  static FR_INLINE void stream(void* to, R value) { _mm256_stream_ps(static_cast<float*>(to), value); }
  static FR_INLINE void store(c10::Half* to, R value) {
    store_unaligned(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  static FR_INLINE __m256i narrow(__m256i low, __m256i high) {
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0b11'01'10'00);
  }
  template <class>
  static FR_INLINE void store_two(c10::BFloat16* to, R low, R high) {
    store_unaligned(to, narrow((__m256i)(round_to_bfloat16(low) >> 16), (__m256i)(round_to_bfloat16(high) >> 16)));
  }
  template <class>
  static FR_INLINE void store_two(uint8_t* to, R low, R high) {
    const __m256i shorts = narrow(_mm256_cvttps_epi32(low), _mm256_cvttps_epi32(high));
    store_unaligned(to, _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
  }
};

template <>
struct Ops<double> : PortableOps<double> {
  static FR_INLINE R mul_add(R a, R b, R c) { return _mm256_fmadd_pd(a, b, c); }
  static FR_INLINE R at_least(R x, R bound) { return _mm256_max_pd(bound, x); }
  static FR_INLINE R at_most(R x, R bound) { return _mm256_min_pd(bound, x); }
  static FR_INLINE uint32_t to_bits(Flags<double> flags) { return _mm256_movemask_pd((R)flags); }
};

}  // namespace fused_residual::cpu::avx2

#include "loops.h"
