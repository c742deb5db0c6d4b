// The primitives of activations.h for one number, as a CUDA thread computes them. cpu/math.h has their vector twins.
#pragma once

#include <math.h>

#include "dtype.h"

namespace fused_residual {

template <class S>
using IfScalar = std::enable_if_t<std::is_floating_point_v<S>, S>;

template <class S>
FR_INLINE IfScalar<S> select(bool condition, S yes, S no) {
  return condition ? yes : no;
}

template <class S>
FR_INLINE IfScalar<S> mul_add(S a, S b, S c) {
  return ::fma(a, b, c);
}

// A NaN in `x` comes through.
template <class S>
FR_INLINE IfScalar<S> at_least(S x, S bound) {
  return x < bound ? bound : x;
}

template <class S>
FR_INLINE IfScalar<S> at_most(S x, S bound) {
  return x > bound ? bound : x;
}

template <class S>
FR_INLINE IfScalar<S> minus_abs(S x) {
  return -::fabs(x);
}

// The GPU's short division is good to 2 ulp, and gives 0 for a divisor above 2^126.
template <class S>
FR_INLINE IfScalar<S> divide(S a, S b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<S, float>) return __fdividef(a, b);
#endif
  return a / b;
}

template <class S>
FR_INLINE IfScalar<S> hyperbolic_tangent(S x) {
  return ::tanh(x);
}

template <class S>
FR_INLINE IfScalar<S> exp_nonpositive(S x) {
  return ::exp(x);
}

template <class S>
FR_INLINE IfScalar<S> expm1_nonpositive(S x) {
  return ::expm1(x);
}

template <class S>
FR_INLINE IfScalar<S> logistic(S x) {
  return divide(S(1), 1 + ::exp(-x));
}

template <class S>
FR_INLINE IfScalar<S> normal_cdf(S x) {
  return S(0.5) * ::erfc(x * S(-M_SQRT1_2));
}

}  // namespace fused_residual
