"""Finds out what this machine can build."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

OLDEST_TORCH = "2.11"
ARCHITECTURES_WITHOUT_A_GPU = "7.5;8.0;9.0+PTX"
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
}
# Fused multiply-adds are written out, so that no result depends on what the compiler chose to contract.
KERNEL_FLAGS = ["-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]


class NoCuda(Exception):
    """Says why the build is CPU-only."""


def instruction_sets() -> dict[str, list[str]]:
    return X86_FLAGS if platform.machine() == "x86_64" else {}


def cuda_toolkit(torch_cuda: str | None) -> Path:
    """The root of a toolkit that suits torch's CUDA version."""
    if os.environ.get("FUSED_RESIDUAL_CUDA") == "0":
        raise NoCuda("FUSED_RESIDUAL_CUDA is 0")
    if torch_cuda is None:
        raise NoCuda("this torch has no CUDA support")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if nvcc is None:
        raise NoCuda("nvcc was not found")
    # nvcc on the PATH may be a wrapper script, so it is asked where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True).stderr
    top, major = re.search(r"^#\$ _HERE_=(.+)$", plan, re.M), re.search(r"CUDACC_VER_MAJOR__=(\d+)", plan)
    if not top or not major:
        raise NoCuda(f"{nvcc} does not run: {plan.strip()}")
    if major[1] != torch_cuda.partition(".")[0]:
        raise NoCuda(f"{nvcc} is for CUDA {major[1]}, and torch for CUDA {torch_cuda}")
    return Path(top[1]).parent
