#include <ATen/ExpandUtils.h>
#include <ATen/ops/result_type.h>

#include "../autograd/backward.h"
#include "../bridge/aten_formulas.h"
#include "ops.h"
#include "overlap.h"
#include "raw.h"

namespace fused_residual {
namespace {

// Everything that can refuse an in-place call on real memory, before anything is written.
void check_target(const at::Tensor& x, const at::Tensor& residual, const Options& options) {
  const bool over_x = options.target == Target::kInput;
  const at::Tensor &target = over_x ? x : residual, &other = over_x ? residual : x;
  const char *name = over_x ? "x" : "residual", *other_name = over_x ? "residual" : "x";
  check_writable(target, needs_gradient({x, residual}));
  TORCH_CHECK(!target.is_inference() || c10::InferenceMode::is_enabled(), "cannot write the result over ", name,
              ": it is an inference tensor, and inference mode is off. Clone it, or use inplace=False");
  TORCH_CHECK(!may_overlap_itself(target), "cannot write the result over ", name,
              ": more than one of its elements refers to a single memory location, as after expand or unfold. "
              "Clone it, or use inplace=False");
  if (!other.defined()) return;
  if (other.sizes() != target.sizes() || other.device() != target.device()) {
    const at::DimVector shape = check_addable(x, residual);
    TORCH_CHECK(target.sizes() == at::IntArrayRef(shape), "cannot write a result of shape ", at::IntArrayRef(shape),
                " over ", name, " of shape ", target.sizes(), "; use inplace=False");
    TORCH_CHECK(other.is_cpu() || other.device() == target.device(), "cannot write a result on ", other.device(),
                " over ", name, " on ", target.device(), "; use inplace=False");
  }
  if (is_same_view(target, other)) {
    TORCH_CHECK(!over_x,
                "x and residual overlap: they are the same memory. For x += activation(x), use inplace='residual'");
  } else {
    TORCH_CHECK(!may_overlap(target, other), "cannot write the result over ", name, ": it may overlap ", other_name,
                " in memory. Clone one of them, or use inplace=False");
  }
}

// Views of one tensor share a version counter, so a write to either spoils a saved reference to the other.
bool x_survives(const at::Tensor& x, const at::Tensor& residual, Target target) {
  if (target != Target::kResidual) return target == Target::kNew;
  return !x.is_alias_of(residual) && !is_same_view(x, residual);
}

Keep choose_keep(const at::Tensor& x, const at::Tensor& residual, const Options& options) {
  const bool survives = x_survives(x, residual, options.target);
  TORCH_CHECK_VALUE(options.strategy != Strategy::kRecompute || survives,
                    "strategy='recompute' needs x in backward, and x shares memory with the residual that is "
                    "overwritten; use strategy='save' or 'auto'");
  if (!needs_gradient({x})) return Keep::kNothing;
  switch (options.strategy) {
    case Strategy::kRecompute:
      return Keep::kInput;
    case Strategy::kSave:
      return Keep::kCopy;
    case Strategy::kCompact:
      return Keep::kCodes;
    default:
      return has_two_slopes(options.activation) ? Keep::kCodes : survives ? Keep::kInput : Keep::kCopy;
  }
}

// `out` has the shape of x, and is new unless `target` says otherwise.
at::Tensor fuse(const at::Tensor& x, const at::Tensor& residual, at::Tensor out, const Activation& activation,
                Target target, Keep keep) {
  std::optional<Recorder> recorder;
  if (needs_gradient({x, residual})) {
    const bool residual_first = target == Target::kResidual;
    recorder.emplace(kActResidualBackward, Settings{activation, dim_order(x), keep, residual_first, x.scalar_type()},
                     TensorRefs{residual_first ? residual : x, residual_first ? x : residual});
    if (keep == Keep::kInput) recorder->save_and_watch(x);
  }
  const at::Tensor kept = raw::act_forward(x, residual, out, activation, keep);
  // After the kernel, as in ATen: a dispatch mode recognises a saved tensor by the version it had.
  if (target != Target::kNew) out.unsafeGetTensorImpl()->bump_version();
  if (recorder) {
    target == Target::kNew ? recorder->attach_to_new(out) : recorder->attach_to_overwritten(out);
    if (kept.defined()) recorder->save(kept);
  }
  return out;
}

// For a residual that is larger than x, or of a kind that the kernels do not read. Still rounds once.
at::Tensor activate_then_add(const at::Tensor& x, const at::Tensor& residual, const Options& options, Keep keep) {
  if (options.target == Target::kInput) {
    TORCH_CHECK(!residual.is_complex(), "cannot write a complex result over x of type ", x.scalar_type());
  }
  const at::ScalarType type = at::result_type(x, residual);
  const at::Tensor none;
  const at::Tensor activated =
      fuse(x, none, allocate_sum(x, none, wide_type(x.scalar_type())), options.activation, Target::kNew, keep);
  if (options.target == Target::kResidual) return residual.add_(activated);
  if (options.target == Target::kInput) return x.copy_(activated.add(residual));
  return differentiable_add(activated, residual, type);
}

at::Tensor with_aten(const at::Tensor& x, const at::Tensor& residual, const Options& options) {
  // ATen keeps either the input or the result. A clone shields whichever the caller is free to change.
  const bool keeps_result = aten::keeps_result(options.activation);
  const bool x_may_change = options.target != Target::kNew || options.strategy == Strategy::kSave ||
                            options.strategy == Strategy::kCompact || has_two_slopes(options.activation);
  // A trace may be run with gradients, however it was taken.
  const bool recording = at::GradMode::is_enabled() || !is_running_eagerly();
  const at::Tensor activated =
      aten::value(options.activation, recording && !keeps_result && x_may_change ? x.clone() : x);
  if (options.target == Target::kResidual) return residual.add_(activated);
  if (options.target == Target::kInput) {
    const at::Tensor sum = residual.defined() ? activated.add(residual) : activated;
    TORCH_CHECK(at::canCast(sum.scalar_type(), x.scalar_type()), "cannot write a result of type ", sum.scalar_type(),
                " over x of type ", x.scalar_type());
    return x.copy_(sum);
  }
  if (residual.defined()) return activated.add(residual);
  return recording && keeps_result ? activated.clone() : activated;
}

}  // namespace

at::DimVector check_addable(const at::Tensor& x, const at::Tensor& residual) {
  const auto is_host_scalar = [](const at::Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; };
  TORCH_CHECK(x.device() == residual.device() || is_host_scalar(x) || is_host_scalar(residual),
              "Expected all tensors to be on the same device, but x is on ", x.device(), " and residual on ",
              residual.device());
  return at::infer_size_dimvector(x.sizes(), residual.sizes());
}

at::Tensor act_residual(const at::Tensor& x, const at::Tensor& residual, const Options& options) {
  const bool has_residual = residual.defined();
  TORCH_CHECK_VALUE(has_residual || options.target != Target::kResidual, "inplace='residual' needs a residual");
  if (has_residual && options.target != Target::kNew && x.is_meta() != residual.is_meta()) {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but x is on ", x.device(), " and residual on ",
                residual.device());
  }
  if (!is_running_eagerly() || !is_ordinary(x) || (has_residual && !is_ordinary(residual))) {
    return with_aten(x, residual, options);
  }
  if (options.target != Target::kNew) check_target(x, residual, options);
  if (!suits_kernels(x)) return with_aten(x, residual, options);

  const Keep keep = choose_keep(x, residual, options);
  if (has_residual) {
    const bool matches = residual.sizes() == x.sizes() && residual.device() == x.device();
    const bool within_x =
        matches || (x.sizes() == at::IntArrayRef(check_addable(x, residual)) && residual.device() == x.device());
    if (!within_x || !suits_kernels(residual)) return activate_then_add(x, residual, options, keep);
  }
  if (options.target != Target::kNew) {
    return fuse(x, residual, options.target == Target::kInput ? x : residual, options.activation, options.target, keep);
  }
  const bool promotes = has_residual && residual.scalar_type() != x.scalar_type();
  at::Tensor out = allocate_sum(x, residual, promotes ? at::result_type(x, residual) : x.scalar_type());
  return fuse(x, residual, std::move(out), options.activation, Target::kNew, keep);
}

}  // namespace fused_residual
