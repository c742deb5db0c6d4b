// A thread's access to an operand of any strides, alignment and dtype.
#pragma once

#include <cstring>

#include "../elementwise.h"
#include "divisor.h"
#include "pack.h"

namespace fused_residual::cuda {

// Calls `visitor` with the type of `dtype`, which is no wider than S.
template <class S, class Visitor>
FR_INLINE void visit_dtype_within(Dtype dtype, Visitor visitor) {
  if constexpr (std::is_same_v<S, double>) {
    if (dtype == Dtype::kDouble) return visitor(double{});
  }
  if (dtype == Dtype::kFloat) return visitor(float{});
  dtype == Dtype::kHalf ? visitor(c10::Half{}) : visitor(c10::BFloat16{});
}

// With one larger memcpy, nvcc moves the registers to local memory.
template <int kBytes>
FR_INLINE void copy_words(void* to, const void* from) {
  FR_UNROLL for (int i = 0; i < kBytes; i += 4)
      memcpy(static_cast<char*>(to) + i, static_cast<const char*>(from) + i, 4);
}

template <class S, int kLanes>
class StridedArray {
 public:
  // A span's bits as they lie in memory. Converting them waits for the load, so that is left until all are under way.
  using Bits = Pack<uint32_t, kLanes * sizeof(S) / sizeof(uint32_t)>;

  StridedArray() = default;
  StridedArray(const Operand& operand, const ElementwiseJob& job) : data_(operand.data), dtype_(operand.dtype) {
    for (int dim = 0; dim < job.dims; ++dim) {
      jumps_[dim] = operand.strides[dim] - (dim > 0 ? operand.strides[dim - 1] * job.sizes[dim - 1] : 0);
      if (jumps_[dim] != 0) dims_ = dim + 1;
    }
    packed_ = dims_ == 1 && jumps_[0] == 1 && is_pack_aligned(data_);
  }

  FR_INLINE Bits load(Span span, const Divisor* sizes) const {
    Bits bits{};
    if (!data_) return bits;
    const auto keep = [&](const auto& pack) { copy_words<sizeof pack>(&bits, &pack); };
    if (packed_ && span.count == kLanes) {
      visit_dtype_within<S>(dtype_, [&](auto t) { keep(Pack<decltype(t), kLanes>::load(data_, span.first)); });
    } else {
      const Offsets offsets = locate(span.first, sizes);
      visit_dtype_within<S>(dtype_,
                            [&](auto t) { keep(Pack<decltype(t), kLanes>::gather(data_, span.count, offsets)); });
    }
    return bits;
  }

  FR_INLINE Pack<S, kLanes> widen(const Bits& bits) const {
    auto values = Pack<S, kLanes>::absent();
    if (!data_) return values;
    visit_dtype_within<S>(dtype_, [&](auto t) {
      Pack<decltype(t), kLanes> pack;
      copy_words<sizeof pack>(&pack, &bits);
      values = pack.template as<S>();
    });
    return values;
  }

  FR_INLINE void store(const Pack<S, kLanes>& values, Span span, const Divisor* sizes) const {
    if (!data_) return;
    if (packed_ && span.count == kLanes) {
      visit_dtype_within<S>(dtype_, [&](auto t) { values.template as<decltype(t)>().store(data_, span.first); });
    } else {
      const Offsets offsets = locate(span.first, sizes);
      visit_dtype_within<S>(dtype_,
                            [&](auto t) { values.template as<decltype(t)>().scatter(data_, span.count, offsets); });
    }
  }

 private:
  struct Offsets {
    uint64_t lane[kLanes];  // unsigned, because the terms may wrap around before they cancel

    FR_INLINE int64_t operator()(int i) const { return lane[i]; }
  };

  // Every step along a dimension adds its jump, so the steps taken so far give the offset, with no remainders.
  FR_INLINE Offsets locate(int64_t first, const Divisor* sizes) const {
    Offsets offsets;
    uint64_t steps[kLanes];
    FR_UNROLL for (int i = 0; i < kLanes; ++i) {
      steps[i] = first + i;
      offsets.lane[i] = steps[i] * jumps_[0];
    }
    FR_NO_UNROLL for (int dim = 1; dim < dims_; ++dim) {
      FR_UNROLL for (int i = 0; i < kLanes; ++i) {
        steps[i] = sizes[dim - 1].into(steps[i]);
        offsets.lane[i] += steps[i] * jumps_[dim];
      }
    }
    return offsets;
  }

  void* data_;
  Dtype dtype_;
  bool packed_;
  int dims_ = 1;             // past these the operand runs on, as if they were one
  int64_t jumps_[kMaxDims];  // a dimension's stride, less what the dimension inside it has covered
};

}  // namespace fused_residual::cuda
