// The AVX-512 intrinsics that csrc/cpu/avx512.cpp uses, lane by lane, so that it can be checked on any CPU.
#pragma once

#include <c10/util/Half.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

template <class T, int kCount>
struct Lanes {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T>
using Sixteen = typename Lanes<T, 16>::type;
using Words = Sixteen<uint32_t>;
using Halves = Lanes<uint16_t, 32>::type;

template <class V>
V blend(uint32_t mask, V yes, V no) {
  for (unsigned i = 0; i < sizeof yes / sizeof yes[0]; ++i) no[i] = mask >> i & 1 ? yes[i] : no[i];
  return no;
}

template <class V>
V fused_multiply_add(V a, V b, V c) {
  for (unsigned i = 0; i < sizeof a / sizeof a[0]; ++i) a[i] = std::fma(a[i], b[i], c[i]);
  return a;
}

template <class V>
uint32_t sign_bits(V lanes) {
  uint32_t bits = 0;
  for (unsigned i = 0; i < sizeof lanes / sizeof lanes[0]; ++i) bits |= uint32_t{lanes[i] < 0} << i;
  return bits;
}

template <class From, class To, class V>
Sixteen<To> convert(V vector) {
  return __builtin_convertvector((Sixteen<From>)vector, Sixteen<To>);
}

}  // namespace emulated

using __m128i = emulated::Lanes<int64_t, 2>::type;
using __m256i = emulated::Lanes<int64_t, 4>::type;
using __m512i = emulated::Lanes<int64_t, 8>::type;
using __m512d = emulated::Lanes<double, 8>::type;
using __m512 = emulated::Sixteen<float>;

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { return emulated::fused_multiply_add(a, b, c); }
inline __m512d _mm512_fmadd_pd(__m512d a, __m512d b, __m512d c) { return emulated::fused_multiply_add(a, b, c); }
inline __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
inline __m512d _mm512_max_pd(__m512d a, __m512d b) { return a > b ? a : b; }
inline __m512 _mm512_min_ps(__m512 a, __m512 b) { return a < b ? a : b; }
inline __m512d _mm512_min_pd(__m512d a, __m512d b) { return a < b ? a : b; }
inline uint32_t _mm512_movepi32_mask(__m512i a) { return emulated::sign_bits((emulated::Sixteen<int32_t>)a); }
inline uint32_t _mm512_movepi64_mask(__m512i a) { return emulated::sign_bits(a); }
inline __m512 _mm512_cvtepi32_ps(__m512i a) { return emulated::convert<int32_t, float>(a); }
inline __m512i _mm512_cvttps_epi32(__m512 a) { return (__m512i)emulated::convert<float, int32_t>(a); }
inline __m512i _mm512_cvtepu8_epi32(__m128i a) { return (__m512i)emulated::convert<uint8_t, int32_t>(a); }
inline __m128i _mm512_cvtepi32_epi8(__m512i a) { return (__m128i)emulated::convert<int32_t, uint8_t>(a); }
inline __m512i _mm512_set1_epi32(uint32_t a) { return (__m512i)(emulated::Words{} + a); }
inline __m512i _mm512_castsi256_si512(__m256i a) { return __m512i{a[0], a[1], a[2], a[3]}; }
inline uint32_t _mm512_cmpord_ps_mask(__m512 a, __m512 b) { return emulated::sign_bits((a == a) & (b == b)); }
inline uint32_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  return emulated::sign_bits((emulated::Words)(a & b) != 0);
}

inline void _mm512_stream_ps(float* to, __m512 a) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof a != 0) std::abort();
  std::memcpy(to, &a, sizeof a);
}

inline __m512i _mm512_mask_add_epi32(__m512i otherwise, uint32_t mask, __m512i a, __m512i b) {
  using emulated::Words;
  return (__m512i)emulated::blend(mask, (Words)a + (Words)b, (Words)otherwise);
}

inline __m512i _mm512_maskz_permutexvar_epi16(uint32_t mask, __m512i sources, __m512i a) {
  using emulated::Halves;
  return (__m512i)emulated::blend(mask, __builtin_shuffle((Halves)a, (Halves)sources), Halves{});
}

inline __m512i _mm512_permutex2var_epi16(__m512i a, __m512i sources, __m512i b) {
  using emulated::Halves;
  return (__m512i)__builtin_shuffle((Halves)a, (Halves)b, (Halves)sources);
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  __m512 result = {};
  for (int i = 0; i < 16; ++i) result[i] = c10::Half(((emulated::Sixteen<uint16_t>)a)[i], c10::Half::from_bits());
  return result;
}

inline __m256i _mm512_cvtps_ph(__m512 a, int) {
  emulated::Sixteen<uint16_t> result = {};
  for (int i = 0; i < 16; ++i) result[i] = c10::Half(a[i]).x;
  return (__m256i)result;
}
