// One vector register, in the compiler's portable vector types. An instruction set overloads what it does better.
#pragma once

namespace fused_residual::cpu::FR_ISA {

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class S>
inline constexpr int kWidth = kRegisterBytes / sizeof(S);
template <class S>
using Integer = std::conditional_t<sizeof(S) == 4, int32_t, int64_t>;

// As many T as a register has S.
template <class T, class S>
using Like = typename VectorOf<T, kWidth<S>>::type;
template <class S>
using Register = Like<S, S>;
template <class S>
using Flags = decltype(Register<S>() < Register<S>());

using Floats = Register<float>;
using Doubles = Register<double>;
using Words = Like<uint32_t, float>;

template <class Vector>
FR_INLINE Vector load_unaligned(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
FR_INLINE void store_unaligned(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Round to nearest even; the result is in the upper half of each word.
FR_INLINE Words round_to_bfloat16(Floats value) {
  const Words bits = (Words)value;
  return (bits + 0x7fff + ((bits >> 16) & 1)) | (Words)(value != value);
}

// float16 to and from the lower half of each word. c10::Half converts one number at a time, with branches.
inline constexpr int kHalfShift = 23 - 10, kHalfRebias = (127 - 15) << 23;

FR_INLINE Floats widen_float16(Words bits) {
  const auto size = (Flags<float>)(bits & 0x7fff);
  const Flags<float> normal = (size << kHalfShift) + kHalfRebias + ((size >= 0x7c00) & kHalfRebias);
  const auto denormal = (Flags<float>)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)((Words)(size < 0x400 ? denormal : normal) | (bits >> 15 << 31));
}

FR_INLINE Words round_to_float16(Floats value) {
  const auto unbounded = (Floats)((Words)value & 0x7fffffff);
  const Floats size = unbounded < 0x1p16f ? unbounded : 0x1p16f;  // which becomes infinity
  const Words bits = (Words)size;
  const Words normal = (bits - kHalfRebias + 0xfff + ((bits >> kHalfShift) & 1)) >> kHalfShift;
  const Words denormal = (Words)(size + 0.5f) & 0x7ff;  // the last place of 0.5 is worth the smallest float16
  return (size < 0x1p-14f ? denormal : normal) | ((Words)(value != value) & 0x200) | ((Words)value >> 31 << 15);
}

template <class S>
struct PortableOps {
  using R = Register<S>;
  using Ints = Like<int32_t, S>;

#ifdef __FP_FAST_FMA
  static constexpr bool kHasFma = true;
  static FR_INLINE R mul_add(R a, R b, R c) {
    FR_UNROLL for (int i = 0; i < kWidth<S>; ++i) a[i] = ::fma(a[i], b[i], c[i]);
    return a;
  }
#else
  static constexpr bool kHasFma = false;
  static FR_INLINE R mul_add(R a, R b, R c) { return a * b + c; }
#endif

  static FR_INLINE R at_least(R x, R bound) { return x < bound ? bound : x; }
  static FR_INLINE R at_most(R x, R bound) { return x > bound ? bound : x; }

  static FR_INLINE Flags<S> lane_bits() {
    Flags<S> bits = {};
    FR_UNROLL for (int i = 0; i < kWidth<S>; ++i) bits[i] = 1 << i;
    return bits;
  }
  static FR_INLINE uint32_t to_bits(Flags<S> flags) {
    flags &= lane_bits();
    uint32_t bits = 0;
    FR_UNROLL for (int i = 0; i < kWidth<S>; ++i) bits |= flags[i];
    return bits;
  }
  // Those of the register that starts at bit `first`.
  static FR_INLINE Flags<S> from_bits(uint32_t bits, int first) {
    const Flags<S> wanted = lane_bits() << first;
    return (wanted & static_cast<Integer<S>>(bits)) == wanted;
  }

  static FR_INLINE R load(const S* from) { return load_unaligned<R>(from); }
  static FR_INLINE R load(const uint8_t* from) {
    return __builtin_convertvector(__builtin_convertvector(load_unaligned<Like<uint8_t, S>>(from), Ints), R);
  }
  static FR_INLINE R load(const c10::BFloat16* from) {
    return (R)(__builtin_convertvector(load_unaligned<Like<uint16_t, S>>(from), Words) << 16);
  }
  static FR_INLINE R load(const c10::Half* from) {
    return widen_float16(__builtin_convertvector(load_unaligned<Like<uint16_t, S>>(from), Words));
  }

  static FR_INLINE void store(S* to, R value) { store_unaligned(to, value); }
  static FR_INLINE void store(uint8_t* to, R value) {
    store_unaligned(to, __builtin_convertvector(__builtin_convertvector(value, Ints), Like<uint8_t, S>));
  }
  static FR_INLINE void store(c10::BFloat16* to, R value) {
    store_unaligned(to, __builtin_convertvector(round_to_bfloat16(value) >> 16, Like<uint16_t, S>));
  }
  static FR_INLINE void store(c10::Half* to, R value) {
    store_unaligned(to, __builtin_convertvector(round_to_float16(value), Like<uint16_t, S>));
  }

  // Stores past the caches, where the instruction set can.
  static FR_INLINE void stream(void* to, R value) { store_unaligned(to, value); }

  // Narrowing two registers at once takes fewer shuffles on some instruction sets.
  template <class Ops, class T>
  static FR_INLINE void store_two(T* to, R low, R high) {
    Ops::store(to, low);
    Ops::store(to + kWidth<S>, high);
  }
};

template <class S>
struct Ops : PortableOps<S> {};

}  // namespace fused_residual::cpu::FR_ISA
