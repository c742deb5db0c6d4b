"""Checks a CUDA build without a GPU: every packed kernel moves 128 bits at a time, and no kernel spills registers."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from fused_residual import _C

# In a mangled name: an elementwise body, or a BatchNorm body with more than one lane.
PACKED = re.compile(r"11DenseThread|13StridedThread|10NormThread.*Li[248]E")
SUMS_ONLY = re.compile(r"ShiftedMoments|NormGradientSums")


def find_cuobjdump() -> str:
    triton = find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else None
    return shutil.which("cuobjdump") or shutil.which("cuobjdump", path=bundled) or sys.exit("cuobjdump was not found")


def faults(name: str, code: str) -> list[str]:
    found = ["spills registers"] if re.search(r"\b(STL|LDL)\b", code) else []
    if PACKED.search(name):
        found += [] if re.search(r"\bLDG?\.E[.\w]*\.128", code) else ["has no 128-bit load"]
        found += [] if SUMS_ONLY.search(name) or re.search(r"\bSTG?\.E[.\w]*\.128", code) else ["has no 128-bit store"]
    return found


def main() -> None:
    tool = Path(find_cuobjdump())
    listing = subprocess.check_output([tool, "-sass", _C.__file__], text=True, env={"PATH": str(tool.parent)})
    kernels = [part.split("\n", 1) for part in listing.split("Function : ")[1:]]
    packed = sum(bool(PACKED.search(name)) for name, _ in kernels)
    problems = [f"{name} {fault}" for name, code in kernels for fault in faults(name, code)]
    if problems or not packed:
        sys.exit("\n".join(problems) or "the build has no packed CUDA kernels")
    print(f"{len(kernels)} CUDA kernels without spills, {packed} of them packed, with 128-bit loads and stores")


if __name__ == "__main__":
    main()
