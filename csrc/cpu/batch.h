// Several registers worked on in step. One register's formula is a long chain of dependent instructions; the others
// fill its waits.
#pragma once

#include "registers.h"

#define FR_EACH_PART FR_UNROLL for (int i = 0; i < kParts; ++i)

namespace fused_residual::cpu::FR_ISA {

template <class S, int kParts>
struct Mask {
  static constexpr int kBytes = kParts * kWidth<S> / 8;
  Flags<S> part[kParts];

  FR_INLINE Mask operator!() const {
    Mask result;
    FR_EACH_PART result.part[i] = ~part[i];
    return result;
  }

  static FR_INLINE Mask from_bits(uint64_t bits) {
    Mask result;
    FR_EACH_PART result.part[i] = Ops<S>::from_bits(bits >> i * kWidth<S> / 32 * 32, i * kWidth<S> % 32);
    return result;
  }

  static FR_INLINE Mask load(const uint8_t* from) {
    uint64_t bits = 0;
    __builtin_memcpy(&bits, from, kBytes);
    return from_bits(bits);
  }

  FR_INLINE void store(uint8_t* to) const {
    uint64_t bits = 0;
    FR_EACH_PART bits |= uint64_t{Ops<S>::to_bits(part[i])} << (i * kWidth<S>);
    __builtin_memcpy(to, &bits, kBytes);
  }
};

template <class S, int kParts>
struct Batch {
  using Scalar = S;
  using Condition = Mask<S, kParts>;
  static constexpr int kLanes = kParts * kWidth<S>;
  static_assert(kBlock % kLanes == 0 && kLanes % 8 == 0 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  Register<S> part[kParts];

  Batch() = default;
  // Subtracting 0 broadcasts and, unlike adding it, keeps the sign of -0.
  FR_INLINE Batch(S scalar) { FR_EACH_PART part[i] = scalar - Register<S>{}; }

  template <class T>
  static FR_INLINE Batch load(const T* from) {
    Batch result;
    FR_EACH_PART result.part[i] = Ops<S>::load(from + i * kWidth<S>);
    return result;
  }

  template <class T>
  FR_INLINE void store(T* to) const {
    FR_UNROLL for (int i = 0; i < kParts; i += 2) {
      Ops<S>::template store_two<Ops<S>>(to + i * kWidth<S>, part[i], part[i + 1]);
    }
  }

  FR_INLINE S sum() const {
    Register<S> total = part[0];
    FR_UNROLL for (int i = 1; i < kParts; ++i) total += part[i];
    using Quarter = typename VectorOf<S, 16 / sizeof(S)>::type;
    Quarter quarters[kRegisterBytes / 16];
    __builtin_memcpy(quarters, &total, sizeof total);
    FR_UNROLL for (int i = 1; i < kRegisterBytes / 16; ++i) quarters[0] += quarters[i];
    const Quarter last = quarters[0];
    if constexpr (sizeof(S) == 4) return (last[0] + last[2]) + (last[1] + last[3]);
    return last[0] + last[1];
  }
};

// Four registers keep the arithmetic units busy. Rows can be too short for that many.
inline constexpr int kParts = 4;
template <class S>
using RowBatch = Batch<S, std::min<int>(kParts, kShortestRow / kWidth<S>)>;

template <class V>
concept IsBatch = requires { V::kLanes; };

// The second operand may be a plain number.
#define FR_BINARY(Result, name, expression)                                                                      \
  template <class S, int kParts>                                                                                 \
  FR_INLINE Result<S, kParts> name(const Batch<S, kParts>& a, const std::type_identity_t<Batch<S, kParts>>& b) { \
    Result<S, kParts> result;                                                                                    \
    FR_EACH_PART result.part[i] = expression;                                                                    \
    return result;                                                                                               \
  }

FR_BINARY(Batch, operator+, a.part[i] + b.part[i])
FR_BINARY(Batch, operator-, a.part[i] - b.part[i])
FR_BINARY(Batch, operator*, a.part[i] * b.part[i])
FR_BINARY(Batch, divide, a.part[i] / b.part[i])
FR_BINARY(Batch, at_least, Ops<S>::at_least(a.part[i], b.part[i]))
FR_BINARY(Batch, at_most, Ops<S>::at_most(a.part[i], b.part[i]))
FR_BINARY(Batch, bitwise_or, (Register<S>)((Flags<S>)a.part[i] | (Flags<S>)b.part[i]))
FR_BINARY(Mask, operator<, a.part[i] < b.part[i])
FR_BINARY(Mask, operator<=, a.part[i] <= b.part[i])
#undef FR_BINARY

template <class S, int kParts>
FR_INLINE Batch<S, kParts> operator-(const Batch<S, kParts>& a) {
  Batch<S, kParts> result;
  FR_EACH_PART result.part[i] = -a.part[i];
  return result;
}

template <class S, int kParts>
FR_INLINE Batch<S, kParts> select(const Mask<S, kParts>& mask, const Batch<S, kParts>& yes,
                                  const Batch<S, kParts>& no) {
  Batch<S, kParts> result;
  FR_EACH_PART result.part[i] = mask.part[i] ? yes.part[i] : no.part[i];
  return result;
}

template <class S, int kParts>
FR_INLINE Batch<S, kParts> mul_add(const Batch<S, kParts>& a, const Batch<S, kParts>& b, const Batch<S, kParts>& c) {
  Batch<S, kParts> result;
  FR_EACH_PART result.part[i] = Ops<S>::mul_add(a.part[i], b.part[i], c.part[i]);
  return result;
}

}  // namespace fused_residual::cpu::FR_ISA
