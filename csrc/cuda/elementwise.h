// The work of one thread of an elementwise kernel, and the grid that covers a job. It compiles for the host as well.
#pragma once

#include <algorithm>

#include "strided.h"

namespace fused_residual::cuda {

// A thread owns whole bytes of the side stream, so no two write the same byte.
template <class StepT>
inline constexpr int kLeastLanes = StepT::kCodes == Codes::kWriteBits || StepT::kCodes == Codes::kReadBits ? 8 : 1;

// A span's operands, in registers. All are loaded before any is stored, so the loads wait for memory together.
template <class StepT, class T, int kLanes>
struct SpanValues {
  static constexpr Codes kCodes = StepT::kCodes;
  using Bytes = Pack<uint8_t, kLanes>;

  Span span;
  uint8_t* codes;
  bool codes_are_packed;
  Pack<T, kLanes> in[StepT::kInputs], out[StepT::kOutputs];
  Bytes bytes{};
  uint32_t bits = 0;

  FR_INLINE SpanValues(Span span, uint8_t* codes, bool codes_are_packed)
      : span(span), codes(codes), codes_are_packed(codes_are_packed) {
    if constexpr (kCodes == Codes::kReadBits) bits = codes[span.first / 8];
    if constexpr (kCodes == Codes::kReadBytes) {
      bytes = codes_are_packed ? Bytes::load(codes, span.first) : Bytes::gather(codes, span.count, span);
    }
  }

  // Fills `out`, and writes the side stream.
  FR_INLINE void compute(const Constants<Wide<T>>& constants) {
    FR_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      Element<Wide<T>> e;
      FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) e.in[k] = in[k].lane[lane];
      e.bit = bits >> lane & 1;
      e.byte = bytes.lane[lane];
      StepT::apply(e, constants);
      FR_UNROLL for (int k = 0; k < StepT::kOutputs; ++k) out[k].lane[lane] = e.out[k];
      if constexpr (kCodes == Codes::kWriteBits) bits |= uint32_t{e.bit} << lane;
      if constexpr (kCodes == Codes::kWriteBytes) bytes.lane[lane] = static_cast<uint8_t>(e.byte);
    }
    if constexpr (kCodes == Codes::kWriteBits) codes[span.first / 8] = bits;
    if constexpr (kCodes == Codes::kWriteBytes) {
      codes_are_packed ? bytes.store(codes, span.first) : bytes.scatter(codes, span.count, span);
    }
  }
};

// Aligned arrays of one dtype. Threads past the last whole pack take the tail.
template <class StepT, class T>
struct DenseThread {
  static constexpr int kTailLanes = kLeastLanes<StepT>;
  static constexpr int kLanes = std::max(kPackLanes<T>, kTailLanes);

  const void* inputs[StepT::kInputs];
  void* outputs[StepT::kOutputs];
  uint8_t* codes;
  int64_t numel;
  Constants<Wide<T>> constants;

  explicit DenseThread(const ElementwiseJob& job)
      : codes(job.codes), numel(job.numel), constants(job.constants<Wide<T>>()) {
    for (int k = 0; k < StepT::kInputs; ++k) inputs[k] = job.inputs[k].data;
    for (int k = 0; k < StepT::kOutputs; ++k) outputs[k] = job.outputs[k].data;
  }

  int64_t threads() const { return numel / kLanes + ceil_div(numel % kLanes, kTailLanes); }

  FR_INLINE void operator()(int64_t thread) const {
    const int64_t packs = numel / kLanes;
    if (thread < packs) return run<kLanes, true>({thread * kLanes, kLanes});
    const int64_t first = packs * kLanes + (thread - packs) * kTailLanes;
    if (first < numel) run<kTailLanes, false>(Span::within(numel, first, kTailLanes));
  }

  template <int kWidth, bool kPacked>
  FR_INLINE void run(Span span) const {
    using Values = Pack<T, kWidth>;
    SpanValues<StepT, T, kWidth> lanes(span, codes, kPacked);
    FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) {
      lanes.in[k] = kPacked ? Values::load(inputs[k], span.first) : Values::gather(inputs[k], span.count, span);
    }
    lanes.compute(constants);
    FR_UNROLL for (int k = 0; k < StepT::kOutputs; ++k) {
      if (!outputs[k]) continue;
      kPacked ? lanes.out[k].store(outputs[k], span.first) : lanes.out[k].scatter(outputs[k], span.count, span);
    }
  }
};

// Any strides, alignment and mix of dtypes. Each operand that is an aligned array still moves in packs.
template <class StepT, class S>
struct StridedThread {
  static constexpr int kLanes = std::max(kPackLanes<S>, kLeastLanes<StepT>);
  using Array = StridedArray<S, kLanes>;

  Array inputs[StepT::kInputs], outputs[StepT::kOutputs];
  Divisor sizes[kMaxDims - 1];
  uint8_t* codes;
  bool codes_are_aligned;
  int64_t numel;
  Constants<S> constants;

  explicit StridedThread(const ElementwiseJob& job)
      : codes(job.codes), codes_are_aligned(is_pack_aligned(codes)), numel(job.numel), constants(job.constants<S>()) {
    for (int k = 0; k < StepT::kInputs; ++k) inputs[k] = Array(job.inputs[k], job);
    for (int k = 0; k < StepT::kOutputs; ++k) outputs[k] = Array(job.outputs[k], job);
    for (int dim = 0; dim + 1 < job.dims; ++dim) sizes[dim] = Divisor(job.sizes[dim]);
  }

  int64_t threads() const { return ceil_div(numel, kLanes); }

  FR_INLINE void operator()(int64_t thread) const {
    if (thread * kLanes >= numel) return;
    const Span span = Span::within(numel, thread * kLanes, kLanes);
    SpanValues<StepT, S, kLanes> lanes(span, codes, codes_are_aligned && span.count == kLanes);
    typename Array::Bits bits[StepT::kInputs];
    FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) bits[k] = inputs[k].load(span, sizes);
    FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) lanes.in[k] = inputs[k].widen(bits[k]);
    lanes.compute(constants);
    FR_UNROLL for (int k = 0; k < StepT::kOutputs; ++k) outputs[k].store(lanes.out[k], span, sizes);
  }
};

// Calls `launch(body)` once; `body(t)` is the work of thread t, and does nothing from `body.threads()` on.
template <class Launch>
void plan(const ElementwiseJob& job, Launch launch) {
  bool packed = job.is_dense() && is_pack_aligned(job.codes);
  for (const Operand& input : job.inputs) packed = packed && is_pack_aligned(input.data);
  for (const Operand& output : job.outputs) packed = packed && is_pack_aligned(output.data);
  visit_step(job.step, job.activation, [&](auto step) {
    visit_dtype(job.dtype, [&](auto t) {
      if (packed) {
        launch(DenseThread<decltype(step), decltype(t)>(job));
      } else {
        launch(StridedThread<decltype(step), Wide<decltype(t)>>(job));
      }
    });
  });
}

}  // namespace fused_residual::cuda
