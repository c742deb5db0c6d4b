#include "overlap.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

namespace fused_residual {
namespace {

int64_t address(const at::TensorBase& tensor) { return reinterpret_cast<intptr_t>(tensor.const_data_ptr()); }

// The bytes from the first element to the end of the last, leaving out dimensions that move by whole periods.
int64_t extent(const at::TensorBase& tensor, int64_t period = 0) {
  int64_t bytes = tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t step = tensor.stride(dim) * tensor.element_size();
    if (period == 0 || step % period != 0) bytes += (tensor.size(dim) - 1) * step;
  }
  return bytes;
}

// As t[:, :4] and t[:, 4:] do: they interleave, but each keeps to its own part of every period.
bool take_turns(const at::TensorBase& a, const at::TensorBase& b, int64_t period) {
  const int64_t lead = ((address(b) - address(a)) % period + period) % period;
  return extent(a, period) <= lead && lead + extent(b, period) <= period;
}

}  // namespace

bool may_overlap_itself(const at::TensorBase& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= reach) return true;
    reach += (size - 1) * stride;
  }
  return false;
}

bool may_overlap(const at::TensorBase& a, const at::TensorBase& b) {
  if (a.numel() == 0 || b.numel() == 0 || a.device() != b.device()) return false;
  if (address(a) + extent(a) <= address(b) || address(b) + extent(b) <= address(a)) return false;
  for (const at::TensorBase* tensor : {&a, &b}) {
    for (const int64_t stride : tensor->strides()) {
      if (stride > 0 && take_turns(a, b, stride * tensor->element_size())) return false;
    }
  }
  return true;
}

bool is_same_view(const at::TensorBase& a, const at::TensorBase& b) {
  if (address(a) != address(b) || a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

}  // namespace fused_residual
