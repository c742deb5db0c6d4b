// The separate add and copy that odd operands need. On a CPU our loops transpose and convert faster than stock's.
#pragma once

#include "tensors.h"

namespace fused_residual {

bool suits_plain_loops(TensorRefs tensors);

// (a + b).to(type), for tensors that suit the loops. The caller gives `a` up, and gets it back if it can hold the sum.
at::Tensor run_add(const at::Tensor& a, const at::Tensor& b, at::ScalarType type);

// tensor.contiguous(format), for any tensor.
at::Tensor run_contiguous(const at::Tensor& tensor, at::MemoryFormat format);

}  // namespace fused_residual
