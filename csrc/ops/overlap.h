// Memory overlap checks that follow strides. ATen's own give up on anything that is not dense.
#pragma once

#include <ATen/core/TensorBase.h>

namespace fused_residual {

// Each errs on the side of true for exotic strides.
bool may_overlap_itself(const at::TensorBase& tensor);
bool may_overlap(const at::TensorBase& a, const at::TensorBase& b);

// Whether each element of one is the same memory as that element of the other.
bool is_same_view(const at::TensorBase& a, const at::TensorBase& b);

}  // namespace fused_residual
