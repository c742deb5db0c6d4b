// Division by a number that is known at launch, as a multiplication: a GPU has no instruction for it. ATen's IntDivider
// does this for 32 bits only.
#pragma once

#include <bit>

#include "../dtype.h"

namespace fused_residual::cuda {

// Exact for every dividend below 2^63 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint64_t value)
      : shift_(std::bit_width(value - 1)), multiplier_((__uint128_t{1} << (63 + shift_)) / value + 1) {}

  FR_INLINE uint64_t into(uint64_t dividend) const {
    return static_cast<uint64_t>(__uint128_t{2 * dividend} * multiplier_ >> 64) >> shift_;
  }

 private:
  int shift_;
  uint64_t multiplier_;
};

}  // namespace fused_residual::cuda
