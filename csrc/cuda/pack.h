// Adjacent elements that a thread moves in 16-byte accesses.
#pragma once

#include "../dtype.h"

namespace fused_residual::cuda {

inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kPackBytes = 16;

template <class T>
inline constexpr int kPackLanes = kPackBytes / sizeof(T);

inline bool is_pack_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % kPackBytes == 0; }

// No pointer here is __restrict__, because an output may be an input.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes < kPackBytes ? sizeof(T) * kLanes : kPackBytes) Pack {
  T lane[kLanes];

  // An absent array reads as -0.
  static FR_INLINE Pack load(const void* array, int64_t index) {
    Pack pack;
    if (array) {
      pack.copy_from(*reinterpret_cast<const Pack*>(static_cast<const T*>(array) + index));
    } else {
      FR_UNROLL for (int i = 0; i < kLanes; ++i) pack.lane[i] = T(-0.0f);
    }
    return pack;
  }

  FR_INLINE void store(void* array, int64_t index) const {
    reinterpret_cast<Pack*>(static_cast<T*>(array) + index)->copy_from(*this);
  }

 private:
  // A plain struct copy lets nvcc split the access by field.
  FR_INLINE void copy_from(const Pack& other) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Pack) % kPackBytes == 0) {
      FR_UNROLL for (int i = 0; i < sizeof(Pack) / kPackBytes; ++i) {
        reinterpret_cast<uint4*>(this)[i] = reinterpret_cast<const uint4*>(&other)[i];
      }
      return;
    }
#endif
    *this = other;
  }
};

}  // namespace fused_residual::cuda
