// The activations as ATen calls, for tensors that the kernels cannot take and for derivatives that they lack.
#pragma once

#include "../activations.h"
#include "tensors.h"

namespace fused_residual::aten {

at::Tensor value(const Activation& activation, const at::Tensor& x);

// Whether ATen's autograd keeps the result of `value`. Otherwise it keeps the input.
bool keeps_result(const Activation& activation);

// Differentiable to any order.
at::Tensor input_gradient(const Activation& activation, const at::Tensor& grad, const at::Tensor& x);

// Bits as 0 and 1, or bytes as slopes, in the shape of `like`.
at::Tensor decode(const Activation& activation, const at::Tensor& codes, const at::Tensor& like, at::IntArrayRef order);

}  // namespace fused_residual::aten
