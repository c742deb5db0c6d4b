#include "plain.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "../options.h"
#include "elementwise.h"

namespace fused_residual {
namespace {

at::Tensor add_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b) {
  static const Activation identity = parse_activation(LeakyRelu::kName, /*negative slope*/ 1);
  const at::Tensor full = a.sizes() == out.sizes() ? a : a.variable_data().expand(out.sizes());
  run_elementwise(Step::kForward, identity, dim_order(out), {full, b}, {out});
  return out;
}

}  // namespace

bool suits_plain_loops(TensorRefs tensors) {
  return std::ranges::all_of(tensors, &at::Tensor::is_cpu) && kernels_can_run_unseen(tensors);
}

at::Tensor run_add(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  const at::DimVector sizes = at::infer_size_dimvector(a.sizes(), b.sizes()), strides = sum_strides(a, b, type);
  const bool fits = a.scalar_type() == type && a.sizes().equals(sizes) && a.strides().equals(strides);
  return add_into(fits ? a : allocate(sizes, strides, a.options().dtype(type)), a, b);
}

at::Tensor run_contiguous(const at::Tensor& tensor, at::MemoryFormat format) {
  if (tensor.is_contiguous(format) || !suits_plain_loops({tensor})) return tensor.contiguous(format);
  return add_into(allocate_in_format(tensor, format), tensor, {});
}

}  // namespace fused_residual
