// Runs the BatchNorm kernels on tensors. Nothing here knows of autograd.
#pragma once

#include <array>

#include "../norm.h"
#include "tensors.h"

namespace fused_residual {

// Any of the tensors may be undefined, as in at::batch_norm.
struct BatchNorm {
  at::Tensor weight, bias, running_mean, running_var;
  bool batch_statistics;
  double momentum, eps;
};

at::ScalarType parameter_type_of(const at::Tensor& x, const BatchNorm& norm);

// Whether the kernels cover this call. Those that they do not include all that stock refuses.
bool suits_norm_kernels(const at::Tensor& x, const BatchNorm& norm);

// The memory format in which the kernels take x and give their results.
at::MemoryFormat norm_format(const at::Tensor& x);

// x is dense in that format, and so is the residual. Returns the result and the kept coefficients.
std::pair<at::Tensor, at::Tensor> run_norm_forward(const at::Tensor& x, const at::Tensor& residual,
                                                   const BatchNorm& norm, const Activation& activation);

// Returns the gradients of x, the weight and the bias, each if it is wanted.
std::array<at::Tensor, 3> run_norm_backward(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& coefficients,
                                            bool batch_statistics, double eps, const Activation& activation,
                                            at::ScalarType parameter_type, std::array<bool, 3> wanted);

}  // namespace fused_residual
