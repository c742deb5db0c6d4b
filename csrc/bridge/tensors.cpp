#include "tensors.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include <algorithm>

#include "../elementwise.h"

namespace fused_residual {
namespace {

#ifdef FR_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

const at::Tensor& with_memory(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.storage().nbytes() > 0, "the memory of a tensor of shape ", tensor.sizes(),
              " has been freed, as by untyped_storage().resize_(0). To free x before backward, use strategy='save'");
  return tensor;
}

}  // namespace

bool is_running_eagerly() {
  using c10::DispatchKey;
  using Modes = c10::impl::TorchDispatchModeTLS;
  using ModeKey = c10::impl::TorchDispatchModeKey;
  constexpr c10::DispatchKeySet kTransforms{DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::Tracer,
                                            DispatchKey::PreDispatch, DispatchKey::Functionalize};
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  if (included.has_any(kTransforms)) return false;
  return !included.has(DispatchKey::Python) ||
         !(Modes::get_mode(ModeKey::FAKE) || Modes::get_mode(ModeKey::PROXY) || Modes::get_mode(ModeKey::FUNCTIONAL));
}

bool is_ordinary(const at::Tensor& tensor) {
  return (tensor.key_set() & at::kTensorSubclassLike).empty() && (tensor.is_cpu() || tensor.is_cuda()) &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor._fw_grad(0).defined();
}

bool suits_kernels(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  const at::ScalarType type = tensor.scalar_type();
  const bool known_type = type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
  if (!known_type || !is_ordinary(tensor) || tensor.dim() > kMaxDims) return false;
  if (tensor.is_cuda() && !kWithCuda) {
    TORCH_WARN_ONCE(
        "fused_residual was built without CUDA, so CUDA tensors take plain PyTorch operations. "
        "Install a CUDA toolkit that matches torch, then reinstall fused-residual.");
    return false;
  }
  return true;
}

bool kernels_can_run_unseen(TensorRefs tensors) {
  return !c10::impl::dispatch_mode_enabled() && is_running_eagerly() &&
         std::all_of(tensors.begin(), tensors.end(), suits_kernels);
}

const void* read_only(const at::Tensor& tensor) {
  return tensor.defined() ? with_memory(tensor).const_data_ptr() : nullptr;
}

void* writable(const at::Tensor& tensor) { return tensor.defined() ? with_memory(tensor).mutable_data_ptr() : nullptr; }

Dtype dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return Dtype::kFloat;
    case at::kDouble:
      return Dtype::kDouble;
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kHalf:
      return Dtype::kHalf;
    default:
      TORCH_CHECK_TYPE(false, "fused_residual has no kernel for ", type);
  }
}

at::ScalarType wide_type(at::ScalarType type) { return type == at::kDouble ? at::kDouble : at::kFloat; }

}  // namespace fused_residual
