// The forward kernels as operators without autograd. A dispatch mode sees these, so it learns of every write and the
// graph keeps the same tensors with the mode as without. Checkpointing depends on that.
#pragma once

#include "../bridge/norm.h"
#include "../options.h"

namespace fused_residual::raw {

// Writes the result to `out`. Returns the copy or the codes, if `keep` asks for them.
at::Tensor act_forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& out,
                       const Activation& activation, Keep keep);

// Returns the result and the kept coefficients.
std::tuple<at::Tensor, at::Tensor> norm_forward(const at::Tensor& x, const at::Tensor& residual, const BatchNorm& norm,
                                                const Activation& activation);

}  // namespace fused_residual::raw
