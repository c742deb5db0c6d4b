// The primitives of activations.h for batches: inlined, with no branch and no table.
#pragma once

#include "batch.h"
#include "polynomials.h"

namespace fused_residual::cpu::FR_ISA {

template <class S, size_t kTerms>
FR_INLINE Batch<S> polynomial(const Batch<S>& x, const S (&coefficients)[kTerms]) {
  Batch<S> result = coefficients[0];
  FR_UNROLL for (size_t i = 1; i < kTerms; ++i) result = mul_add(result, x, Batch<S>(coefficients[i]));
  return result;
}

// x = n ln(2) / kDivisor + rest, with power = 2^n. The power is 0 at the lowest n, one below the normal range.
template <class S, int kDivisor>
struct Reduced {
  Batch<S> power, rest;

  FR_INLINE explicit Reduced(const Batch<S>& x) {
    using V = Batch<S>;
    using Limits = std::numeric_limits<S>;
    // Adding this rounds to a whole number and leaves the biased exponent in the lowest bits.
    constexpr S kRounder = S(3ull << (Limits::digits - 2)) + (Limits::max_exponent - 1);
    const V rounded = mul_add(x, V(kDivisor * M_LOG2E), V(kRounder));
    const V n = rounded - kRounder;
    power = shift_into_exponent(rounded);
    if constexpr (sizeof(S) == 4 && Ops<S>::kHasFma) {
      rest = mul_add(n, V(-M_LN2 / kDivisor), x);  // ln(2) happens to be a float to within 2e-9
    } else {
      constexpr double kHigh = 0.693145751953125, kLow = 1.42860682030941723212e-6;  // n kHigh is exact
      rest = mul_add(n, V(-kLow / kDivisor), mul_add(n, V(-kHigh / kDivisor), x));
    }
  }
};

template <class S>
inline constexpr S kExpUnderflow = -(std::numeric_limits<S>::max_exponent - 1) * M_LN2;

// expm1(rest) / rest
template <class S>
FR_INLINE Batch<S> expm1_ratio(const Batch<S>& rest) {
  return mul_add(polynomial(rest, Polynomials<S>::kExpm1), rest, Batch<S>(1));
}

template <class S>
FR_INLINE Batch<S> exp_nonpositive(const Batch<S>& x) {
  const Reduced<S, 1> r(at_least(x, kExpUnderflow<S>));
  return r.power * mul_add(expm1_ratio(r.rest), r.rest, Batch<S>(1));
}

// Here and in tanh, -(1 - power) stands for power - 1: it is -0 near x = 0, so the sign of a zero survives.
template <class S>
FR_INLINE Batch<S> expm1_nonpositive(const Batch<S>& x) {
  const Reduced<S, 1> r(at_least(x, kExpUnderflow<S>));
  return mul_add(r.power, expm1_ratio(r.rest) * r.rest, -(Batch<S>(1) - r.power));
}

// The addition theorem, with tanh(n ln(2) / 2) = (2^n - 1) / (2^n + 1) and a short series for the rest.
template <class S>
FR_INLINE Batch<S> hyperbolic_tangent(const Batch<S>& x) {
  using V = Batch<S>;
  constexpr S kSaturated = 20;
  const Reduced<S, 2> r(at_most(at_least(x, -kSaturated), kSaturated));
  const V square = r.rest * r.rest;
  const V small = r.rest * mul_add(polynomial(square, Polynomials<S>::kTanh), square, V(1));
  const V above = r.power + 1, below = -(V(1) - r.power);
  return divide(mul_add(above, small, below), mul_add(below, small, above));
}

template <class S>
FR_INLINE Batch<S> minus_abs(const Batch<S>& x) {
  return bitwise_or(x, S(-0.0));
}

template <class S>
FR_INLINE Batch<S> normal_cdf(const Batch<S>& x) {
  using V = Batch<S>;
  const V t = divide(V(1), mul_add(minus_abs(x), V(-kTailScale), V(1)));
  const V tail = polynomial(t, Polynomials<S>::kTail) * t * exp_nonpositive(x * x * V(-0.5));
  return select(x < V(0), tail, V(1) - tail);
}

}  // namespace fused_residual::cpu::FR_ISA
