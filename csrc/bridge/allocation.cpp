#include "allocation.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

namespace fused_residual {
namespace {

// A fresh large block is otherwise mapped by one page fault per 4 KiB, which costs more than the kernel that fills it.
void advise_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!tensor.is_cpu() || tensor.nbytes() < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (start + tensor.nbytes()) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// The strides of a unary operation's result.
at::DimVector dense_strides(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return at::DimVector(tensor.strides());
  return at::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
}

// The strides that TensorIterator picks. They differ from the operands' only where those are ambiguous or disagree.
at::DimVector iterator_strides(at::TensorList operands) {
  const at::Tensor result;
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).check_all_same_device(false);
  config.declare_static_dtype_and_device(at::kFloat, at::kMeta).add_output(result);
  for (const at::Tensor& operand : operands) config.add_const_input(operand);
  return at::DimVector(config.build().output().strides());
}

at::Tensor without_values(at::IntArrayRef sizes, at::IntArrayRef strides) {
  return at::detail::empty_strided_meta(sizes, strides, at::kFloat);
}

}  // namespace

DimOrder dim_order(const at::Tensor& tensor) {
  DimOrder order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  if (!tensor.is_contiguous()) {
    const at::DimVector strides = dense_strides(tensor);
    std::sort(order.begin(), order.end(),
              [&](int64_t a, int64_t b) { return std::pair(-strides[a], a) < std::pair(-strides[b], b); });
  }
  return order;
}

at::DimVector sum_strides(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  // On a CPU, stock first copies an operand of another dtype, which makes it dense.
  const bool copied = b.is_cpu() && b.scalar_type() != type;
  return iterator_strides({a, copied ? without_values(b.sizes(), dense_strides(b)) : b});
}

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, const at::TensorOptions& options) {
  // The dispatcher costs as much as a small kernel, and only a dispatch mode would notice its absence.
  at::Tensor tensor = options.device().is_cpu() && !c10::impl::dispatch_mode_enabled()
                          ? at::Tensor(at::detail::empty_strided_cpu(sizes, strides, options))
                          : at::empty_strided(sizes, strides, options);
  advise_huge_pages(tensor);
  return tensor;
}

at::Tensor allocate_in_order(at::IntArrayRef sizes, at::IntArrayRef order, const at::TensorOptions& options) {
  at::DimVector strides(sizes.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(sizes[*dim], 1);
  }
  return allocate(sizes, strides, options);
}

at::Tensor allocate_in_format(const at::Tensor& like, at::MemoryFormat format) {
  DimOrder order(like.dim());
  std::iota(order.begin(), order.end(), 0);
  if (format != at::MemoryFormat::Contiguous) std::rotate(&order[1], &order[2], order.end());
  return allocate_in_order(like.sizes(), order, like.options());
}

at::Tensor allocate_sum(const at::Tensor& x, const at::Tensor& residual, at::ScalarType type) {
  const at::TensorOptions options = x.options().dtype(type);
  const bool alike = !residual.defined() || (residual.sizes() == x.sizes() && residual.is_contiguous());
  if (alike && x.is_contiguous()) return allocate_in_order(x.sizes(), dim_order(x), options);
  const bool unambiguous = std::all_of(x.sizes().begin(), x.sizes().end(), [](int64_t size) { return size > 1; });
  if (unambiguous) return allocate(x.sizes(), dense_strides(x), options);
  at::DimVector strides = iterator_strides(x);
  if (residual.defined()) strides = sum_strides(without_values(x.sizes(), strides), residual, type);
  return allocate(x.sizes(), strides, options);
}

}  // namespace fused_residual
