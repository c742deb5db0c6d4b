// The public operators: checks, then the choice between the kernels and ATen. An undefined residual means none.
#pragma once

#include "../bridge/norm.h"
#include "../options.h"

namespace fused_residual {

at::Tensor act_residual(const at::Tensor& x, const at::Tensor& residual, const Options& options);

at::Tensor norm_act_residual(const at::Tensor& x, const at::Tensor& residual, const BatchNorm& norm,
                             const Activation& activation);

// Raises unless stock could add the two. Returns the shape of the sum.
at::DimVector check_addable(const at::Tensor& x, const at::Tensor& residual);

}  // namespace fused_residual
