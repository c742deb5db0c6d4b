// How results are laid out and allocated.
#pragma once

#include <ATen/core/Tensor.h>

namespace fused_residual {

// Dimensions from the outermost in memory to the innermost.
using DimOrder = at::DimVector;

DimOrder dim_order(const at::Tensor& tensor);

// The strides that stock gives a + b, where `a` is dense and the sum is of `type`.
at::DimVector sum_strides(const at::Tensor& a, const at::Tensor& b, at::ScalarType type);

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, const at::TensorOptions& options);
at::Tensor allocate_in_order(at::IntArrayRef sizes, at::IntArrayRef order, const at::TensorOptions& options);
at::Tensor allocate_in_format(const at::Tensor& like, at::MemoryFormat format);

// With the shape and strides that stock gives activation(x) + residual, for a residual that broadcasts to x.
at::Tensor allocate_sum(const at::Tensor& x, const at::Tensor& residual, at::ScalarType type);

}  // namespace fused_residual
