// The CPU kernels as pure functions, for torch.compile's graphs. _compiled.py has their shapes and their autograd.
//
// The compiler may choose other strides than it traced, so codes end with the order of the dimensions they were taken
// in.
#include <torch/library.h>

#include "../bridge/elementwise.h"
#include "../options.h"

namespace fused_residual {
namespace {

std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& x, const std::optional<at::Tensor>& maybe_residual,
                                           at::ScalarType type, std::string_view name, double parameter,
                                           std::string_view keep) {
  const Activation activation = parse_activation(name, parameter);
  const at::Tensor residual = maybe_residual.value_or(at::Tensor()), none;
  const DimOrder order = dim_order(x);
  const at::Tensor out = allocate_in_order(x.sizes(), order, x.options().dtype(type));
  if (keep == "codes") {
    const at::Tensor codes = allocate_codes(activation, x, x.dim());
    std::copy(order.begin(), order.end(), codes.data_ptr<uint8_t>() + codes.numel() - x.dim());
    run_elementwise(Step::kForwardCoding, activation, order, {x, residual}, {out}, codes);
    return {out, codes};
  }
  const bool copies = keep == "copy";
  const at::Tensor kept = copies ? allocate_in_order(x.sizes(), order, x.options()) : allocate({0}, {1}, x.options());
  run_elementwise(Step::kForward, activation, order, {x, residual}, {out, copies ? kept : none});
  return {out, kept};
}

at::Tensor backward(const at::Tensor& grad, const at::Tensor& kept, at::ScalarType type, std::string_view name,
                    double parameter) {
  const Activation activation = parse_activation(name, parameter);
  const bool from_codes = kept.scalar_type() == at::kByte;
  const DimOrder order = dim_order(from_codes ? grad : kept);
  const at::Tensor grad_x = allocate_in_order(grad.sizes(), order, grad.options().dtype(type));
  if (from_codes) {
    const at::Tensor codes = kept.contiguous();
    const uint8_t* end = codes.const_data_ptr<uint8_t>() + codes.numel();
    run_elementwise(Step::kBackwardFromCodes, activation, DimOrder(end - grad.dim(), end), {grad}, {grad_x}, codes);
  } else {
    run_elementwise(Step::kBackward, activation, order, {grad, kept}, {grad_x});
  }
  return grad_x;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fused_residual, m) {
  m.def(
      "_compiled_forward(Tensor x, Tensor? residual, ScalarType dtype, str activation, float parameter, str keep) -> "
      "(Tensor, Tensor)",
      {at::Tag::flexible_layout});
  m.def("_compiled_backward(Tensor grad, Tensor kept, ScalarType dtype, str activation, float parameter) -> Tensor",
        {at::Tag::flexible_layout});
  m.impl("_compiled_forward", torch::dispatch(c10::DispatchKey::CPU, forward));
  m.impl("_compiled_backward", torch::dispatch(c10::DispatchKey::CPU, backward));
}

}  // namespace fused_residual
