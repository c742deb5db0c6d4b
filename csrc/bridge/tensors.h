// Which tensors the kernels can take, where their memory is, and as which dtype.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <initializer_list>

#include "../dtype.h"

namespace fused_residual {

using TensorRefs = std::initializer_list<std::reference_wrapper<const at::Tensor>>;

// Whether operations run now on real memory, outside torch.func, tracing and fake modes.
bool is_running_eagerly();

// An ordinary dense-layout CPU or CUDA tensor: no subclass, wrapper, lazy sign or forward gradient.
bool is_ordinary(const at::Tensor& tensor);

// Ordinary, and of a device, dtype and rank that the kernels cover. An undefined tensor passes.
bool suits_kernels(const at::Tensor& tensor);

// For backward, which no dispatch mode may miss.
bool kernels_can_run_unseen(TensorRefs tensors);

// Null for an undefined tensor. Both refuse one whose memory has been freed, which a kernel would take for absent.
const void* read_only(const at::Tensor& tensor);
void* writable(const at::Tensor& tensor);

Dtype dtype_of(at::ScalarType type);
at::ScalarType wide_type(at::ScalarType type);

}  // namespace fused_residual
