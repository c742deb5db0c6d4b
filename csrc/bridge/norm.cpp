#include "norm.h"

#include "allocation.h"
#include "plain.h"

namespace fused_residual {
namespace {

at::Tensor allocate_like(const at::Tensor& x) { return allocate_in_format(x, norm_format(x)); }

at::Tensor allocate_rows(const at::Tensor& x, int64_t rows) {
  return allocate({rows, x.size(1)}, {x.size(1), 1}, x.options().dtype(wide_type(x.scalar_type())));
}

void point_at_rows(NormJob& job, int first, const at::Tensor& rows) {
  char* data = static_cast<char*>(rows.data_ptr());
  for (int64_t row = 0; row < rows.size(0); ++row) {
    job.coefficients[first + row] = data + row * rows.stride(0) * rows.element_size();
  }
}

NormJob describe(const at::Tensor& x, const at::Tensor& coefficients, bool batch_statistics, double eps,
                 const Activation& activation, at::ScalarType parameter_type) {
  NormJob job;
  job.activation = activation;
  job.dtype = dtype_of(x.scalar_type());
  job.parameter_dtype = dtype_of(parameter_type);
  job.channels = x.size(1);
  job.outer = x.is_contiguous() ? x.size(0) : x.numel() / job.channels;
  job.inner = x.numel() / (job.outer * job.channels);
  job.batch_statistics = batch_statistics;
  job.eps = eps;
  job.x = read_only(x);
  point_at_rows(job, 0, coefficients);
  return job;
}

void run(const NormJob& job, Direction direction, [[maybe_unused]] at::Device device) {
#ifdef FR_WITH_CUDA
  if (device.is_cuda()) return cuda::run(job, direction, device.index());
#endif
  cpu::run(job, direction);
}

// Returns `tensor` if it lies in memory as x does, else a copy that does.
at::Tensor laid_out_as(const at::Tensor& x, const at::Tensor& tensor) { return run_contiguous(tensor, norm_format(x)); }

}  // namespace

at::MemoryFormat norm_format(const at::Tensor& x) {
  // With a dimension of size 1, a tensor that lies channels-last may still suggest the contiguous format.
  for (const at::MemoryFormat format : {at::MemoryFormat::ChannelsLast, at::MemoryFormat::ChannelsLast3d}) {
    if (!x.is_contiguous() && x.is_contiguous(format)) return format;
  }
  return x.suggest_memory_format();
}

at::ScalarType parameter_type_of(const at::Tensor& x, const BatchNorm& norm) {
  for (const at::Tensor* tensor : {&norm.weight, &norm.bias, &norm.running_mean}) {
    if (tensor->defined()) return tensor->scalar_type();
  }
  return x.scalar_type();
}

bool suits_norm_kernels(const at::Tensor& x, const BatchNorm& norm) {
  if (!suits_kernels(x) || x.dim() < 2 || x.numel() == 0) return false;
  if (norm.running_mean.defined() != norm.running_var.defined()) return false;
  if (!norm.batch_statistics && !norm.running_mean.defined()) return false;
  const at::ScalarType type = parameter_type_of(x, norm);
  if (type != x.scalar_type() && type != wide_type(x.scalar_type())) return false;
  for (const at::Tensor* tensor : {&norm.weight, &norm.bias, &norm.running_mean, &norm.running_var}) {
    if (!tensor->defined()) continue;
    if (!suits_kernels(*tensor) || tensor->scalar_type() != type || tensor->device() != x.device()) return false;
    if (tensor->dim() != 1 || tensor->size(0) != x.size(1) || !tensor->is_contiguous()) return false;
  }
  return !norm.running_mean.defined() || !(norm.running_mean.requires_grad() || norm.running_var.requires_grad());
}

std::pair<at::Tensor, at::Tensor> run_norm_forward(const at::Tensor& x, const at::Tensor& residual,
                                                   const BatchNorm& norm, const Activation& activation) {
  at::Tensor out = allocate_like(x), coefficients = allocate_rows(x, kKeptCoefficients);
  if (x.is_meta()) return {out, coefficients};
  NormJob job = describe(x, coefficients, norm.batch_statistics, norm.eps, activation, parameter_type_of(x, norm));
  job.other = read_only(residual);
  job.out = writable(out);
  job.weight = read_only(norm.weight);
  job.bias = read_only(norm.bias);
  job.running_mean = writable(norm.running_mean);
  job.running_var = writable(norm.running_var);
  job.momentum = norm.momentum;
  run(job, Direction::kForward, x.device());
  return {std::move(out), std::move(coefficients)};
}

std::array<at::Tensor, 3> run_norm_backward(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& coefficients,
                                            bool batch_statistics, double eps, const Activation& activation,
                                            at::ScalarType parameter_type, std::array<bool, 3> wanted) {
  // A saved-tensor hook may hand back other strides than it was given.
  const at::Tensor dense_x = laid_out_as(x, x), dense_grad = laid_out_as(x, grad), kept = coefficients.contiguous();
  std::array<at::Tensor, 3> result;
  if (wanted[0]) result[0] = allocate_like(dense_x);
  for (const int i : {1, 2}) {
    if (wanted[i]) result[i] = allocate({x.size(1)}, {1}, x.options().dtype(parameter_type));
  }
  const at::Tensor corrections = allocate_rows(x, kCoefficientCount - kKeptCoefficients);
  NormJob job = describe(dense_x, kept, batch_statistics, eps, activation, parameter_type);
  point_at_rows(job, kKeptCoefficients, corrections);
  job.other = read_only(dense_grad);
  job.out = writable(result[0]);
  job.grad_weight = writable(result[1]);
  job.grad_bias = writable(result[2]);
  run(job, Direction::kBackward, x.device());
  return result;
}

}  // namespace fused_residual
