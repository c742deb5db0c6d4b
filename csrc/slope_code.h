// The 8-bit derivative of strategy "compact": code = zero + round(slope * steps).
#pragma once

#include "activations.h"

namespace fused_residual {

inline constexpr int kNanCode = 255;

// Beyond this, too few codes lie between the slopes 0 and 1.
inline constexpr int kWidestSlopeRange = 16;

struct SlopeCode {
  int steps = 1, zero = 0;
};

inline SlopeRange slope_range(const Activation& activation) {
  return visit_activation(activation.index, [&](auto act) {
    if constexpr (decltype(act)::kTwoSlopes) {
      return SlopeRange{0, 1};
    } else {
      return act.slope_range(activation.parameter);
    }
  });
}

// The finest grid that holds the range and on which the slopes 0 and 1 decode exactly.
inline SlopeCode slope_code(const Activation& activation) {
  const SlopeRange range = slope_range(activation);
  for (int steps = (kNanCode - 1) / (range.high - range.low);; --steps) {
    const int zero = ceil(-range.low * steps);
    const bool fits = zero + ceil(range.high * steps) < kNanCode;
    if (fits && steps * (1.0f / steps) == 1.0f && steps * (1.0 / steps) == 1.0) return {steps, zero};
  }
}

}  // namespace fused_residual
