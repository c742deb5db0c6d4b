// What check_kernels.cpp runs: the CUDA thread bodies on a simulated grid, or the CPU kernels of one instruction set.
#pragma once

#include "../../csrc/elementwise.h"
#include "../../csrc/norm.h"

void run_backend(const fused_residual::ElementwiseJob& job);
void run_backend(const fused_residual::NormJob& job, fused_residual::Direction direction);
