"""Builds fused_residual._C against the installed torch. The package's metadata is in pyproject.toml."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
import toolchain

if torch.__version__ < toolchain.OLDEST_TORCH:
    sys.exit(f"fused-residual needs torch {toolchain.OLDEST_TORCH} or later, and {torch.__version__} is installed")


def configure_cuda() -> list[str]:
    """Sets up the environment that torch's build tools read on import. Returns the architectures to build for."""
    try:
        os.environ["CUDA_HOME"] = str(toolchain.cuda_toolkit(torch.version.cuda))
    except toolchain.NoCuda as reason:
        if os.environ.get("FUSED_RESIDUAL_CUDA") == "1":
            sys.exit(f"fused-residual: cannot build for CUDA: {reason}")
        print(f"fused-residual: building for the CPU only: {reason}", file=sys.stderr)
        return []
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "native") in ("", "native"):
        present = sorted({torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())})
        listed = ";".join(f"{major}.{minor}" for major, minor in present)
        os.environ["TORCH_CUDA_ARCH_LIST"] = f"{listed}+PTX" if present else toolchain.ARCHITECTURES_WITHOUT_A_GPU
    return os.environ["TORCH_CUDA_ARCH_LIST"].replace(";", " ").split()


CUDA_ARCHITECTURES = configure_cuda()

from torch.utils import cpp_extension  # noqa: E402

INSTRUCTION_SETS = {f"csrc/cpu/{name}.cpp": flags for name, flags in toolchain.instruction_sets().items()}
# GCC warns of uninitialised values inside its own and torch's headers.
CXX_FLAGS = [*toolchain.KERNEL_FLAGS, "-g0", "-fopenmp", "-fvisibility=hidden", "-Wno-maybe-uninitialized"]
CXX_FLAGS += os.environ.get("FUSED_RESIDUAL_FLAGS", "").split()
# As in KERNEL_FLAGS, the compiler contracts nothing, so every strategy and layout gives the same bits.
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "--threads=0"]


class Build(cpp_extension.BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # An editable install shares its objects with `build_ext --inplace`. Those of another torch are of no use.
        base: str = "build/temp.inplace" if self.inplace else self.build_temp
        self.build_temp: str = os.path.join(base, f"torch-{torch.__version__}")

    def build_extension(self, extension: Extension) -> None:
        def compile_with(source: str, flags: list[str]) -> list[str]:
            return self.compiler.compile(
                [source],
                output_dir=os.path.join(self.build_temp, Path(source).stem),
                include_dirs=extension.include_dirs,
                extra_postargs=[*CXX_FLAGS, *flags],
            )

        # setuptools has one set of flags for a whole extension.
        with ThreadPoolExecutor() as pool:
            compiled = pool.map(compile_with, INSTRUCTION_SETS, INSTRUCTION_SETS.values())
            extension.extra_objects = [path for objects in compiled for path in objects]
        super().build_extension(extension)

    def run(self) -> None:
        super().run()
        record = {
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if CUDA_ARCHITECTURES else None,
            "cuda_architectures": CUDA_ARCHITECTURES,
        }
        Path(self.get_ext_fullpath("fused_residual._C")).with_name("_build.json").write_text(json.dumps(record))


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern) if path.stem not in toolchain.X86_FLAGS)


make_extension = cpp_extension.CUDAExtension if CUDA_ARCHITECTURES else cpp_extension.CppExtension
extension = make_extension(
    "fused_residual._C",
    sources("*.cpp") + (sources("*.cu") if CUDA_ARCHITECTURES else []),
    define_macros=[("AT_PER_OPERATOR_HEADERS", None)] + [("FR_WITH_CUDA", None)] * bool(CUDA_ARCHITECTURES),
    extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
    extra_link_args=CXX_FLAGS,
)

setup(
    ext_modules=[extension],
    cmdclass={"build_ext": Build},
    install_requires=[f"torch=={torch.__version__.partition('+')[0]}"],
)
