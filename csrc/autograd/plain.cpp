// Gives the separate add and copy a history.
#include "../bridge/plain.h"

#include "backward.h"

namespace fused_residual {
namespace {

// The engine sums each gradient over broadcast dimensions and casts it.
const BackwardFunction kAddBackward{"AddBackward", [](Context& context) { return Tensors(2, context.grads[0]); }};

at::Tensor as_sum_of(at::Tensor sum, const at::Tensor& a, const at::Tensor& b) {
  if (needs_gradient({a, b})) {
    Recorder recorder(kAddBackward, {}, {a, b});
    sum.is_same(a) ? recorder.attach_to_overwritten(sum) : recorder.attach_to_new(sum);
  }
  return sum;
}

}  // namespace

at::Tensor differentiable_add(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  return suits_plain_loops({a, b}) ? as_sum_of(run_add(a, b, type), a, b) : a.add(b).to(type);
}

at::Tensor differentiable_contiguous(const at::Tensor& tensor, at::MemoryFormat format) {
  const at::Tensor dense = run_contiguous(tensor, format);
  // The tensor itself, and a copy that ATen made, have their history already.
  return dense.requires_grad() ? dense : as_sum_of(dense, tensor, {});
}

}  // namespace fused_residual
