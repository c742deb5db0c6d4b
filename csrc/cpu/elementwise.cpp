// Splits an elementwise job among threads. Operands that are not plain arrays, and the tail, pass through buffers that
// stay in cache, so one vector loop serves every layout and mix of dtypes.
#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace fused_residual::cpu {
namespace {

// The work below which waking a thread costs more than it saves. Arithmetic goes by registers, and memory by elements.
constexpr int64_t kSmoothGrainRegisters = 2048, kTwoSlopesGrain = 32768;
constexpr int64_t kChunk = 2048;

class Worker {
 public:
  explicit Worker(const ElementwiseJob& job)
      : job_(job),
        kernel_(kernels().elementwise(job)),
        codes_(visit_step(job.step, job.activation, [](auto step) { return step.kCodes; })),
        is_large_(outgrows_caches(job.numel * size_of(job.dtype))) {}

  // `begin` is a multiple of kBlock.
  void run(int64_t begin, int64_t end) {
    if (job_.is_dense()) {
      const int64_t whole = (end - begin) / kBlock * kBlock;
      run_chunk(begin, whole);
      begin += whole;
    }
    for (; begin < end; begin += kChunk) run_chunk(begin, std::min(kChunk, end - begin));
    if (is_large_) finish_streaming();
  }

 private:
  // Where element `index` of the loop lies in the operand.
  int64_t offset_of(const Operand& operand, int64_t index) const {
    int64_t offset = 0;
    for (int dim = 0; dim + 1 < job_.dims; ++dim) {
      offset += index % job_.sizes[dim] * operand.strides[dim];
      index /= job_.sizes[dim];
    }
    return offset + index * operand.strides[job_.dims - 1];
  }

  // The chunk's own address, or null if it has to be staged.
  void* in_place(const Operand& operand, int64_t begin, int64_t count) const {
    if (operand.dtype != job_.dtype || operand.strides[0] != 1 || count % kBlock != 0) return nullptr;
    int64_t run = job_.sizes[0];
    for (int dim = 1; dim < job_.dims && operand.strides[dim] == run; ++dim) run *= job_.sizes[dim];
    if (run < job_.numel && begin % run + count > run) return nullptr;
    return advance(operand.data, operand.dtype, offset_of(operand, begin));
  }

  // Calls `copy(operand's grid, buffer's grid, rows, columns)` on rectangles that cover the chunk.
  template <class Copy>
  void for_each_rectangle(const Operand& operand, void* buffer, int64_t begin, int64_t count, Copy copy) const {
    const int64_t width = job_.sizes[0];
    for (int64_t done = 0; done < count;) {
      const int64_t index = begin + done, columns = std::min(width - index % width, count - done);
      const bool whole_rows = columns == width && job_.dims > 1;
      const int64_t rows =
          whole_rows ? std::min((count - done) / width, job_.sizes[1] - index / width % job_.sizes[1]) : 1;
      copy(Grid{advance(operand.data, operand.dtype, offset_of(operand, index)), whole_rows ? operand.strides[1] : 0,
                operand.strides[0]},
           Grid{advance(buffer, job_.dtype, done), width, 1}, rows, columns);
      done += rows * columns;
    }
  }

  bool is_constant(const Operand& operand) const {
    return std::all_of(operand.strides, operand.strides + job_.dims, [](int64_t stride) { return stride == 0; });
  }

  void run_chunk(int64_t begin, int64_t count) {
    if (count == 0) return;
    const int64_t padded = ceil_div(count, kBlock) * kBlock;
    Arrays arrays{};
    for (int k = 0; k < kMaxInputs; ++k) {
      const Operand& input = job_.inputs[k];
      if (!input.data || (arrays.inputs[k] = in_place(input, begin, count))) continue;
      arrays.inputs[k] = input_buffers_[k];
      if (filled_[k]) continue;
      for_each_rectangle(input, input_buffers_[k], begin, count, kernels().copy(input.dtype, job_.dtype));
      std::memset(advance(input_buffers_[k], job_.dtype, count), 0, (padded - count) * size_of(job_.dtype));
      filled_[k] = is_constant(input);
    }
    for (int k = 0; k < kMaxOutputs; ++k) {
      const Operand& output = job_.outputs[k];
      if (!output.data) continue;
      void* const own = in_place(output, begin, count);
      arrays.outputs[k] = own ? own : output_buffers_[k];
      // An input's lines are in cache already.
      arrays.streamed[k] = is_large_ && own && starts_cache_line(own) && !std::ranges::count(arrays.inputs, own);
    }

    uint8_t* const codes = job_.codes ? job_.codes + code_bytes(codes_, begin) : nullptr;
    const bool stage_codes = codes && padded != count;
    const bool reads_codes = codes_ == Codes::kReadBits || codes_ == Codes::kReadBytes;
    arrays.codes = stage_codes ? code_buffer_ : codes;
    if (stage_codes && reads_codes) {
      std::memset(code_buffer_, 0, code_bytes(codes_, padded));
      std::memcpy(code_buffer_, codes, code_bytes(codes_, count));
    }
    kernel_(job_, arrays, padded);
    if (stage_codes && !reads_codes) std::memcpy(codes, code_buffer_, code_bytes(codes_, count));

    for (int k = 0; k < kMaxOutputs; ++k) {
      if (arrays.outputs[k] != output_buffers_[k]) continue;
      const CopyKernel copy = kernels().copy(job_.dtype, job_.outputs[k].dtype);
      for_each_rectangle(
          job_.outputs[k], output_buffers_[k], begin, count,
          [&](Grid operand, Grid buffer, int64_t rows, int64_t columns) { copy(buffer, operand, rows, columns); });
    }
  }

  const ElementwiseJob& job_;
  const ElementwiseKernel kernel_;
  const Codes codes_;
  const bool is_large_;
  bool filled_[kMaxInputs] = {};
  alignas(64) char input_buffers_[kMaxInputs][kChunk * sizeof(double)];
  alignas(64) char output_buffers_[kMaxOutputs][kChunk * sizeof(double)];
  uint8_t code_buffer_[kChunk];
};

}  // namespace

void run(const ElementwiseJob& job) {
  const int64_t lanes = kernels().register_bytes / std::max<int64_t>(size_of(job.dtype), sizeof(float));
  const int64_t grain = has_two_slopes(job.activation) ? kTwoSlopesGrain : kSmoothGrainRegisters * lanes;
  parallel_for(ceil_div(job.numel, kBlock), grain / kBlock, [&](int64_t first, int64_t last) {
    Worker(job).run(first * kBlock, std::min(last * kBlock, job.numel));
  });
}

}  // namespace fused_residual::cpu
