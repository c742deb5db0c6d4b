#include "elementwise.h"

namespace fused_residual {
namespace {

int64_t broadcast_stride(const at::Tensor& tensor, int64_t dim, int64_t rank) {
  const int64_t own = dim - (rank - tensor.dim());
  return own < 0 || tensor.sizes()[own] == 1 ? 0 : tensor.strides()[own];
}

}  // namespace

void run_elementwise(Step step, const Activation& activation, at::IntArrayRef order, TensorRefs inputs,
                     TensorRefs outputs, const at::Tensor& codes) {
  const at::Tensor& first = *inputs.begin();
  if (first.numel() == 0 || first.is_meta()) return;
  ElementwiseJob job;
  job.step = step;
  job.activation = activation;
  job.numel = first.numel();
  job.dtype = dtype_of(first.scalar_type());
  if (codes.defined()) {
    job.codes = static_cast<uint8_t*>(codes.data_ptr());
    if (!has_two_slopes(activation)) job.code = slope_code(activation);
  }

  c10::SmallVector<std::pair<Operand*, const at::Tensor*>, kMaxInputs + kMaxOutputs> present;
  const auto describe = [&](TensorRefs tensors, Operand* operand, bool written) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined()) {
        operand->data = written ? writable(tensor) : const_cast<void*>(read_only(tensor));
        operand->dtype = dtype_of(tensor.scalar_type());
        operand->strides[0] = 1;
        if (operand->dtype != job.dtype) {
          job.dtype = job.dtype == Dtype::kDouble || operand->dtype == Dtype::kDouble ? Dtype::kDouble : Dtype::kFloat;
        }
        present.emplace_back(operand, &tensor);
      }
      ++operand;
    }
  };
  // Outputs come first: asking for a writable pointer can move a lazily cloned tensor.
  describe(outputs, job.outputs, true);
  describe(inputs, job.inputs, false);

  // Neighbouring dimensions that every operand walks as one are merged.
  const int64_t rank = first.dim();
  job.dims = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    const int64_t size = first.sizes()[*dim];
    if (size == 1) continue;
    bool merges = job.dims > 0;
    for (const auto& [operand, tensor] : present) {
      operand->strides[job.dims] = broadcast_stride(*tensor, *dim, rank);
      merges = merges && operand->strides[job.dims] == operand->strides[job.dims - 1] * job.sizes[job.dims - 1];
    }
    if (merges) {
      job.sizes[job.dims - 1] *= size;
    } else {
      job.sizes[job.dims++] = size;
    }
  }
  if (job.dims == 0) job.sizes[job.dims++] = 1;

#ifdef FR_WITH_CUDA
  if (first.is_cuda()) return cuda::run(job, first.get_device());
#endif
  cpu::run(job);
}

at::Tensor allocate_codes(const Activation& activation, const at::Tensor& x, int64_t spare_bytes) {
  const int64_t bytes = code_bytes(has_two_slopes(activation) ? Codes::kWriteBits : Codes::kWriteBytes, x.numel());
  return allocate({bytes + spare_bytes}, {1}, x.options().dtype(at::kByte));
}

}  // namespace fused_residual
