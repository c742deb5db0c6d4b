// Runs the elementwise kernels on tensors. Nothing here knows of autograd.
#pragma once

#include "../elementwise.h"
#include "allocation.h"
#include "tensors.h"

namespace fused_residual {

// The first input gives the shape, and the others broadcast to it. Any other operand may be undefined.
void run_elementwise(Step step, const Activation& activation, at::IntArrayRef order, TensorRefs inputs,
                     TensorRefs outputs, const at::Tensor& codes = {});

at::Tensor allocate_codes(const Activation& activation, const at::Tensor& x, int64_t spare_bytes = 0);

}  // namespace fused_residual
