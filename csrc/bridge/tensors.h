// Which tensors the kernels can take, and how their results are allocated.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <initializer_list>

#include "../dtype.h"

namespace fused_residual {

using TensorRefs = std::initializer_list<std::reference_wrapper<const at::Tensor>>;

// Dimensions from the outermost in memory to the innermost.
using DimOrder = at::DimVector;

// Whether operations run now on real memory, outside torch.func, tracing and fake modes.
bool is_running_eagerly();

// An ordinary dense-layout CPU or CUDA tensor: no subclass, wrapper, lazy sign or forward gradient.
bool is_ordinary(const at::Tensor& tensor);

// Ordinary, and of a device, dtype and rank that the kernels cover. An undefined tensor passes.
bool suits_kernels(const at::Tensor& tensor);

// For backward, which no dispatch mode may miss.
bool kernels_can_run_unseen(TensorRefs tensors);

Dtype dtype_of(at::ScalarType type);
at::ScalarType wide_type(at::ScalarType type);

DimOrder dim_order(const at::Tensor& tensor);

// The strides that stock gives a + b, where `a` is dense and the sum is of `type`.
at::DimVector sum_strides(const at::Tensor& a, const at::Tensor& b, at::ScalarType type);

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, const at::TensorOptions& options);
at::Tensor allocate_in_order(at::IntArrayRef sizes, at::IntArrayRef order, const at::TensorOptions& options);
at::Tensor allocate_in_format(const at::Tensor& like, at::MemoryFormat format);

// With the shape and strides that stock gives activation(x) + residual, for a residual that broadcasts to x.
at::Tensor allocate_sum(const at::Tensor& x, const at::Tensor& residual, at::ScalarType type);

}  // namespace fused_residual
