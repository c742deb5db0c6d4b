// Scratch memory for one job.
#pragma once

#include <memory>

#include "kernels.h"

namespace fused_residual::cpu {

// Left uninitialised, so that each part is first touched by the thread that fills it. It starts a cache line, as a
// vector that straddles two costs twice; an aligned malloc is slow.
template <class S>
class Buffer {
 public:
  S* allocate(int64_t count) {
    size_t bytes = count * sizeof(S) + kCacheLine;
    void* start = (memory_ = std::make_unique_for_overwrite<char[]>(bytes)).get();
    return static_cast<S*>(std::align(kCacheLine, count * sizeof(S), start, bytes));
  }

 private:
  std::unique_ptr<char[]> memory_;
};

}  // namespace fused_residual::cpu
