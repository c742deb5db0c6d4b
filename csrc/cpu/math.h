// The primitives of activations.h for batches: inlined, with no branch and no table.
#pragma once

#include "batch.h"
#include "polynomials.h"

namespace fused_residual::cpu::FR_ISA {

template <IsBatch V, class S, size_t kTerms>
FR_INLINE V polynomial(const V& x, const S (&coefficients)[kTerms]) {
  V result = coefficients[0];
  FR_UNROLL for (size_t i = 1; i < kTerms; ++i) result = mul_add(result, x, V(coefficients[i]));
  return result;
}

// x = n ln(2) / kDivisor + rest, with power = 2^n. The power is 0 at the lowest n, one below the normal range.
template <class V, int kDivisor>
struct Reduced {
  using S = V::Scalar;
  V power, rest;

  FR_INLINE explicit Reduced(const V& x) {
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
template <IsBatch V, class S = V::Scalar>
FR_INLINE V expm1_ratio(const V& rest) {
  return mul_add(polynomial(rest, Polynomials<S>::kExpm1), rest, V(1));
}

template <IsBatch V, class S = V::Scalar>
FR_INLINE V exp_nonpositive(const V& x) {
  const Reduced<V, 1> r(at_least(x, kExpUnderflow<S>));
  return r.power * mul_add(expm1_ratio(r.rest), r.rest, V(1));
}

// 1 / (1 + exp(-x)). The power is infinite at the highest n, so the result reaches 0.
template <IsBatch V, class S = V::Scalar>
FR_INLINE V logistic(const V& x) {
  const Reduced<V, -1> r(at_most(at_least(x, kExpUnderflow<S> - S(M_LN2)), -kExpUnderflow<S>));
  return divide(V(1), mul_add(r.power, mul_add(expm1_ratio(-r.rest), -r.rest, V(1)), V(1)));
}

// Here and in tanh, -(1 - power) stands for power - 1: it is -0 near x = 0, so the sign of a zero survives.
template <IsBatch V, class S = V::Scalar>
FR_INLINE V expm1_nonpositive(const V& x) {
  const Reduced<V, 1> r(at_least(x, kExpUnderflow<S>));
  return mul_add(r.power, expm1_ratio(r.rest) * r.rest, -(V(1) - r.power));
}

// The addition theorem, with tanh(n ln(2) / 2) = (2^n - 1) / (2^n + 1) and a short series for the rest.
template <IsBatch V, class S = V::Scalar>
FR_INLINE V hyperbolic_tangent(const V& x) {
  constexpr S kSaturated = 20;
  const Reduced<V, 2> r(at_most(at_least(x, -kSaturated), kSaturated));
  const V square = r.rest * r.rest;
  const V small = r.rest * mul_add(polynomial(square, Polynomials<S>::kTanh), square, V(1));
  const V above = r.power + 1, below = -(V(1) - r.power);
  return divide(mul_add(above, small, below), mul_add(below, small, above));
}

template <IsBatch V, class S = V::Scalar>
FR_INLINE V minus_abs(const V& x) {
  return bitwise_or(x, S(-0.0));
}

template <IsBatch V, class S = V::Scalar>
FR_INLINE V normal_cdf(const V& x) {
  const V t = divide(V(1), mul_add(minus_abs(x), V(-kTailScale), V(1)));
  const V tail = polynomial(t, Polynomials<S>::kTail) * t * exp_nonpositive(x * x * V(-0.5));
  return select(x < V(0), tail, V(1) - tail);
}

}  // namespace fused_residual::cpu::FR_ISA
