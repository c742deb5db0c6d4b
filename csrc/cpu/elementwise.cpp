// Splits an elementwise job among threads, and each share into chunks. Operands that are not plain arrays, and the
// tail, are staged, so one vector loop serves every layout and mix of dtypes.
#include <utility>

#include "staging.h"

namespace fused_residual::cpu {
namespace {

// The work below which waking a thread costs more than it saves. Arithmetic goes by registers, and memory by elements.
constexpr int64_t kSmoothGrainRegisters = 2048, kTwoSlopesGrain = 32768;

class Worker {
 public:
  explicit Worker(const ElementwiseJob& job)
      : job_(job),
        kernel_(kernels().elementwise(job)),
        codes_(visit_step(job.step, job.activation, [](auto step) { return step.kCodes; })),
        is_large_(outgrows_caches(job.numel * size_of(job.dtype))) {}

  // `begin` is a multiple of kBlock.
  void run(int64_t begin, int64_t end) && {
    const int64_t tail = end - end % kBlock, longest = std::min(Stage::chunk_length(job_), end - begin);
    for (int k = 0; k < kMaxInputs; ++k) inputs_[k].open(job_, job_.inputs[k], longest);
    for (int k = 0; k < kMaxOutputs; ++k) outputs_[k].open(job_, job_.outputs[k], longest);
    const int64_t step = job_.is_dense() ? end - begin : longest;
    for (; begin < tail; begin += step) run_chunk({begin, std::min(step, tail - begin)});
    if (tail < end) run_chunk({tail, end - tail});
    if (is_large_) finish_streaming();
  }

 private:
  void run_chunk(Chunk chunk) {
    Arrays arrays{};
    for (int k = 0; k < kMaxInputs; ++k) {
      if (job_.inputs[k].data) arrays.inputs[k] = inputs_[k].read(chunk);
    }
    for (int k = 0; k < kMaxOutputs; ++k) {
      if (!job_.outputs[k].data) continue;
      void* const array = arrays.outputs[k] = outputs_[k].locate(chunk);
      // An input's lines are in cache already.
      arrays.streamed[k] = is_large_ && !outputs_[k].is_staged() && starts_cache_line(array) &&
                           !std::ranges::count(arrays.inputs, array);
    }
    if (job_.codes) arrays.codes = job_.codes + code_bytes(codes_, chunk.begin);
    chunk.count % kBlock == 0 ? kernel_(job_, arrays, chunk.count) : run_tail(arrays, chunk.count);
    for (const Stage& output : outputs_) output.write_back(chunk);
  }

  // The kernel takes a whole block, so the codes are staged too.
  void run_tail(Arrays arrays, int64_t count) const {
    uint8_t staged[kBlock] = {};
    uint8_t* const own = std::exchange(arrays.codes, staged);
    const bool reads = codes_ == Codes::kReadBits || codes_ == Codes::kReadBytes;
    if (own && reads) std::memcpy(staged, own, code_bytes(codes_, count));
    kernel_(job_, arrays, kBlock);
    if (own && !reads) std::memcpy(own, staged, code_bytes(codes_, count));
  }

  const ElementwiseJob& job_;
  const ElementwiseKernel kernel_;
  const Codes codes_;
  const bool is_large_;
  Stage inputs_[kMaxInputs], outputs_[kMaxOutputs];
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
