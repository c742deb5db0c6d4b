// The primitives of activations.h for one number, as a CUDA thread computes them. cpu/math.h has their vector twins.
#pragma once

#include <math.h>

#include "dtype.h"

namespace fused_residual {

template <class S>
using IfScalar = std::enable_if_t<std::is_floating_point_v<S>, S>;

// The type of a vector's lanes, or of a scalar.
template <class V>
struct ScalarOf : std::type_identity<V> {};
template <class V>
  requires requires { typename V::Scalar; }
struct ScalarOf<V> : std::type_identity<typename V::Scalar> {};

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

// The slopes take 1 minus this, which would magnify the short division's error in a quotient near 1.
template <class S>
FR_INLINE IfScalar<S> logistic(S x) {
  const S decay = exp_nonpositive(minus_abs(x)), tail = divide(decay, 1 + decay);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace fused_residual
