// A polynomial of coefficients.h, for a CPU vector or the scalar of a CUDA thread.
#pragma once

#include "coefficients.h"
#include "scalar_math.h"

namespace fused_residual {

// At kSign x. The terms are taken at compile time, because a CUDA thread cannot read the host's arrays.
template <const auto& kCoefficients, int kSign = 1, size_t kPower = 0, class V>
FR_INLINE V polynomial(const V& x) {
  constexpr size_t kDegree = sizeof kCoefficients / sizeof kCoefficients[0] - 1;
  constexpr auto kTerm = (kPower % 2 ? kSign : 1) * kCoefficients[kDegree - kPower];
  if constexpr (kPower == kDegree) {
    return V(kTerm);
  } else {
    return mul_add(polynomial<kCoefficients, kSign, kPower + 1>(x), x, V(kTerm));
  }
}

}  // namespace fused_residual
