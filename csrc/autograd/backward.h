// The backward functions, with the edges and saved tensors that each expects.
#pragma once

#include "node.h"

namespace fused_residual {

// Edges: x and the residual, with x at Settings::x_edge. Saved: what Settings::keep says, if x needs a gradient.
extern const BackwardFunction kActResidualBackward;

// Edges: x, weight, bias, residual. Saved: x, coefficients, weight, if any but the residual needs a gradient.
extern const BackwardFunction kNormActResidualBackward;

// The operations of bridge/plain.h, for any tensors and with a history.
at::Tensor differentiable_add(const at::Tensor& a, const at::Tensor& b, at::ScalarType type);
at::Tensor differentiable_contiguous(const at::Tensor& tensor, at::MemoryFormat format);

// Gives grad_x = grad tanh'(x), fresh from the kernel, a history whose next two derivatives are kernels too.
void record_tanh_gradient(const at::Tensor& grad_x, const at::Tensor& grad, const at::Tensor& x,
                          const Settings& settings);

}  // namespace fused_residual
