// Adjacent elements that a thread moves in accesses of up to 16 bytes.
#pragma once

#include "../dtype.h"

namespace fused_residual::cuda {

inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kPackBytes = 16;

template <class T>
inline constexpr int kPackLanes = kPackBytes / sizeof(T);

inline bool is_pack_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % kPackBytes == 0; }

// The elements of a job, in its order, from `first` on. Only the last thread has fewer than all its lanes.
struct Span {
  int64_t first;
  int count;

  static FR_INLINE Span within(int64_t numel, int64_t first, int lanes) {
    return {first, numel - first < lanes ? static_cast<int>(numel - first) : lanes};
  }
  // The index of a lane.
  FR_INLINE int64_t operator()(int lane) const { return first + lane; }
};

// No pointer here is __restrict__, because an output may be an input.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes < kPackBytes ? sizeof(T) * kLanes : kPackBytes) Pack {
  T lane[kLanes];

  // What an absent array reads as.
  static FR_INLINE Pack absent() {
    Pack pack;
    FR_UNROLL for (int i = 0; i < kLanes; ++i) pack.lane[i] = T(-0.0f);
    return pack;
  }

  static FR_INLINE Pack load(const void* array, int64_t index) {
    Pack pack = absent();
    if (array) pack.copy_from(*reinterpret_cast<const Pack*>(static_cast<const T*>(array) + index));
    return pack;
  }

  FR_INLINE void store(void* array, int64_t index) const {
    reinterpret_cast<Pack*>(static_cast<T*>(array) + index)->copy_from(*this);
  }

  // These two move the first `count` lanes singly, each at `index(lane)`.
  template <class Index>
  static FR_INLINE Pack gather(const void* array, int count, Index index) {
    Pack pack = absent();
    FR_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (array && i < count) pack.lane[i] = static_cast<const T*>(array)[index(i)];
    }
    return pack;
  }

  template <class Index>
  FR_INLINE void scatter(void* array, int count, Index index) const {
    FR_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i < count) static_cast<T*>(array)[index(i)] = lane[i];
    }
  }

  template <class To>
  FR_INLINE Pack<To, kLanes> as() const {
    Pack<To, kLanes> pack;
    FR_UNROLL for (int i = 0; i < kLanes; ++i) pack.lane[i] = static_cast<Wide<To>>(lane[i]);
    return pack;
  }

 private:
  // A plain struct copy lets nvcc split the access by field.
  FR_INLINE void copy_from(const Pack& other) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Pack) >= sizeof(uint2)) {
      using Word = std::conditional_t<sizeof(Pack) == sizeof(uint2), uint2, uint4>;
      FR_UNROLL for (int i = 0; i < sizeof(Pack) / sizeof(Word); ++i) {
        reinterpret_cast<Word*>(this)[i] = reinterpret_cast<const Word*>(&other)[i];
      }
      return;
    }
#endif
    *this = other;
  }
};

}  // namespace fused_residual::cuda
