// The element types that the kernels know, and the way from a run-time tag to a C++ type.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define FR_INLINE __host__ __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__)
#define FR_INLINE inline  // instrumenting every inlined copy would take the compiler over ten minutes a file
#else
#define FR_INLINE inline __attribute__((always_inline))
#endif

// Small arrays stay in registers only if the loops over them are unrolled.
#if defined(__CUDA_ARCH__)
#define FR_UNROLL _Pragma("unroll")
#define FR_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define FR_UNROLL
#define FR_NO_UNROLL
#else
#define FR_NO_UNROLL
#define FR_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fused_residual {

enum class Dtype : uint8_t { kFloat, kDouble, kBFloat16, kHalf };

// The type in which elements of T are computed.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class Visitor>
auto visit_dtype(Dtype dtype, Visitor visitor) {
  switch (dtype) {
    case Dtype::kDouble:
      return visitor(double{});
    case Dtype::kBFloat16:
      return visitor(c10::BFloat16{});
    case Dtype::kHalf:
      return visitor(c10::Half{});
    default:
      return visitor(float{});
  }
}

FR_INLINE int64_t size_of(Dtype dtype) { return dtype == Dtype::kDouble ? 8 : dtype == Dtype::kFloat ? 4 : 2; }

template <class Void>
Void* advance(Void* data, Dtype dtype, int64_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(data) + elements * size_of(dtype);
}

FR_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Scalar>
FR_INLINE Scalar read_as(const void* data, Dtype dtype, int64_t index) {
  switch (dtype) {
    case Dtype::kDouble:
      return static_cast<Scalar>(static_cast<const double*>(data)[index]);
    case Dtype::kBFloat16:
      return static_cast<float>(static_cast<const c10::BFloat16*>(data)[index]);
    case Dtype::kHalf:
      return static_cast<float>(static_cast<const c10::Half*>(data)[index]);
    default:
      return static_cast<const float*>(data)[index];
  }
}

template <class Scalar>
FR_INLINE void write_as(void* data, Dtype dtype, int64_t index, Scalar value) {
  switch (dtype) {
    case Dtype::kDouble:
      static_cast<double*>(data)[index] = value;
      break;
    case Dtype::kBFloat16:
      static_cast<c10::BFloat16*>(data)[index] = static_cast<float>(value);
      break;
    case Dtype::kHalf:
      static_cast<c10::Half*>(data)[index] = static_cast<float>(value);
      break;
    default:
      static_cast<float*>(data)[index] = static_cast<float>(value);
  }
}

}  // namespace fused_residual
