// How the loops read and write long arrays, a batch at a time.
#pragma once

#include "batch.h"

namespace fused_residual::cpu::FR_ISA {

// Asks for the batch that the loop will reach later. Left to itself, a CPU may not look far enough ahead in several
// arrays at once. Much further, and they crowd the first-level cache. A prefetch cannot fault.
template <int kLanes, class T>
FR_INLINE void prefetch_past(const T* batch) {
  constexpr uintptr_t kAhead = 24 * kCacheLine;
  FR_UNROLL for (uintptr_t byte = 0; byte < kLanes * sizeof(T); byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(batch) + kAhead + byte));
  }
}

template <class V, class T>
FR_INLINE V load_batch(const T* from) {
  prefetch_past<V::kLanes>(from);
  return V::load(from);
}

// An array that may be absent, and then reads as -0. A branch here would make the compiler load early and spill.
template <class V, class T>
class Source {
 public:
  FR_INLINE void open(const void* array) {
    data_ = array ? static_cast<const T*>(array) : absent_;
    index_mask_ = array ? -1 : 0;
    if (!array) V(-0.0).store(absent_);
  }
  FR_INLINE V operator[](int64_t index) const { return load_batch<V>(data_ + (index & index_mask_)); }

 private:
  const T* data_;
  int64_t index_mask_;
  T absent_[V::kLanes];
};

// A streamed store goes past the caches, which saves reading the memory that it is about to overwrite.
template <class V, class T>
FR_INLINE void copy_batch(const T* from, T* to, bool streamed) {
  if (streamed) {
    FR_UNROLL for (int lane = 0; lane < V::kLanes; lane += kRegisterBytes / sizeof(T)) {
      Ops<float>::stream(to + lane, load_unaligned<Floats>(from + lane));
    }
  } else {
    prefetch_past<V::kLanes>(to);
    FR_UNROLL for (int lane = 0; lane < V::kLanes; lane += kRegisterBytes / sizeof(T)) {
      store_unaligned(to + lane, load_unaligned<Floats>(from + lane));
    }
  }
}

template <class V, class T>
FR_INLINE void store_batch(const V& value, T* to, bool streamed) {
  if (!streamed) {
    prefetch_past<V::kLanes>(to);
    return value.store(to);
  }
  T narrowed[V::kLanes];
  value.store(narrowed);
  copy_batch<V>(narrowed, to, true);
}

}  // namespace fused_residual::cpu::FR_ISA
