// The primitives of activations.h for batches: inlined, with no branch and no gather.
#pragma once

#include <bit>
#include <iterator>

#include "../polynomial.h"
#include "batch.h"

namespace fused_residual::cpu::FR_ISA {

// 2^n, from a number whose lowest bits are n kSteps with the exponent's bias.
template <int kSteps, class S, int kParts>
FR_INLINE Batch<S, kParts> power_of_two(const Batch<S, kParts>& rounded) {
  using Bits = Like<std::make_unsigned_t<Integer<S>>, S>;
  Bits bends = {};
  FR_UNROLL for (int step = 0; step < kSteps; ++step) bends[step] = kPowerBends[step * std::size(kPowerBends) / kSteps];
  Batch<S, kParts> result;
  FR_EACH_PART {
    const Bits steps = (Bits)rounded.part[i];
    Bits power = steps << (std::numeric_limits<S>::digits - std::bit_width<unsigned>(kSteps));
    if constexpr (kSteps > 1) power += __builtin_shuffle(bends, steps);
    result.part[i] = (Register<S>)power;
  }
  return result;
}

// x = n ln(2) / kDivisor + rest, where n is a multiple of 1 / kSteps and power = 2^n. The power is 0 at the lowest n,
// one below the normal range.
template <class V, int kDivisor, int kSteps = 1>
struct Reduced {
  using S = V::Scalar;
  V power, rest;

  FR_INLINE explicit Reduced(const V& x) {
    using Limits = std::numeric_limits<S>;
    // Adding this rounds to a step, and leaves the biased exponent and the step in the lowest bits.
    constexpr S kRounder = S(3ull << (Limits::digits - 2)) / kSteps + (Limits::max_exponent - 1);
    const V rounded = mul_add(x, V(kDivisor * M_LOG2E), V(kRounder));
    const V n = rounded - kRounder;
    power = power_of_two<kSteps>(rounded);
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

// A table of powers halves exp's series, where one register holds enough of them.
template <class S>
inline constexpr int kExpSteps = sizeof(S) == 4 && kWidth<S> >= 8 ? kWidth<S> : 1;

// exp(kSign rest)
template <int kSign, IsBatch V, class S = V::Scalar>
FR_INLINE V exp_of_rest(const V& rest) {
  const auto finish = [&](const V& series) __attribute__((always_inline)) {
    return mul_add(mul_add(series, rest, V(kSign)), rest, V(1));
  };
  if constexpr (kExpSteps<S> > 1) {
    return finish(polynomial<Polynomials<S>::kShortExpm1, kSign>(rest));
  } else {
    return finish(polynomial<Polynomials<S>::kExpm1, kSign>(rest));
  }
}

template <IsBatch V, class S = V::Scalar>
FR_INLINE V exp_nonpositive(const V& x) {
  const Reduced<V, 1, kExpSteps<S>> r(at_least(x, kExpUnderflow<S>));
  return r.power * exp_of_rest<1>(r.rest);
}

// 1 / (1 + exp(-x)). The power is infinite at the highest n, so the result reaches 0.
template <IsBatch V, class S = V::Scalar>
FR_INLINE V logistic(const V& x) {
  const Reduced<V, -1, kExpSteps<S>> r(at_most(at_least(x, kExpUnderflow<S> - S(M_LN2)), -kExpUnderflow<S>));
  return divide(V(1), mul_add(r.power, exp_of_rest<-1>(r.rest), V(1)));
}

// Here and in tanh, -(1 - power) stands for power - 1: it is -0 near x = 0, so the sign of a zero survives.
template <IsBatch V, class S = V::Scalar>
FR_INLINE V expm1_nonpositive(const V& x) {
  const Reduced<V, 1> r(at_least(x, kExpUnderflow<S>));
  const V ratio = mul_add(polynomial<Polynomials<S>::kExpm1>(r.rest), r.rest, V(1));
  return mul_add(r.power, ratio * r.rest, -(V(1) - r.power));
}

// The addition theorem, with tanh(n ln(2) / 2) = (2^n - 1) / (2^n + 1) and a short series for the rest.
template <IsBatch V, class S = V::Scalar>
FR_INLINE V hyperbolic_tangent(const V& x) {
  constexpr S kSaturated = 20;
  const Reduced<V, 2> r(at_most(at_least(x, -kSaturated), kSaturated));
  const V square = r.rest * r.rest;
  const V small = r.rest * mul_add(polynomial<Polynomials<S>::kTanh>(square), square, V(1));
  const V sum = V(1) + r.power, difference = V(1) - r.power;
  return divide(mul_add(sum, small, -difference), mul_add(difference, -small, sum));
}

template <IsBatch V, class S = V::Scalar>
FR_INLINE V minus_abs(const V& x) {
  return bitwise_or(x, S(-0.0));
}

}  // namespace fused_residual::cpu::FR_ISA
