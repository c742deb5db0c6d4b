// Shows ATen's BatchNorm images in two or three dimensions, where there is only one memory format.
//
// Its CPU backward can take a channels-last operand with a dimension of size 1 for a contiguous one, and is then wrong.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace fused_residual {

class Folding {
 public:
  // Leaves tensors as they are.
  Folding() = default;
  // For x, and any tensor of its shape.
  explicit Folding(const at::Tensor& x) {
    if (!x.is_cpu() || x.dim() < 4 || x.sym_numel() == 0) return;
    channels_last_ = x.suggest_memory_format() != at::MemoryFormat::Contiguous;
    sizes_.assign(x.sym_sizes().begin(), x.sym_sizes().end());
    if (channels_last_) std::rotate(&sizes_[1], &sizes_[2], sizes_.end());
  }

  at::Tensor fold(const at::Tensor& tensor) const {
    if (sizes_.empty()) return tensor;
    // The vmap behind is_grads_batched has no rule for flatten.
    if (channels_last_) return tensor.movedim(1, -1).reshape_symint({-1, sizes_.back()});
    return tensor.reshape_symint({sizes_[0], sizes_[1], -1});
  }

  at::Tensor unfold(const at::Tensor& tensor) const {
    if (sizes_.empty() || !tensor.defined()) return tensor;
    const at::Tensor images = tensor.reshape_symint(sizes_);
    return channels_last_ ? images.movedim(-1, 1) : images;
  }

 private:
  bool channels_last_ = false;
  c10::SymDimVector sizes_;  // with the channels where they lie in memory
};

}  // namespace fused_residual
