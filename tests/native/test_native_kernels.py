"""Kernels that this machine cannot run through torch, compiled into a program of their own and checked there."""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import toolchain
import torch

HERE = Path(__file__).parent
CPU = HERE.parents[1] / "csrc" / "cpu"
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU_SOURCES = [HERE / "cpu_runtime.cpp", CPU / "elementwise.cpp", CPU / "norm.cpp"]

pytestmark = pytest.mark.native


def build_and_run(folder, sources, flags, compiler="g++", runner=()):
    command = [compiler, *toolchain.KERNEL_FLAGS, f"-I{Path(torch.__file__).parent / 'include'}", *flags]
    cache = ["ccache"] if shutil.which("ccache") else []

    def compile_one(source):
        subprocess.run([*cache, *command, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, [HERE / "check_kernels.cpp", *sources]))
    subprocess.run([*command, *objects, "-o", folder / "check"], check=True)
    done = subprocess.run([*runner, folder / "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 1_000_000


def test_cuda_thread_bodies_on_a_simulated_grid(tmp_path):
    build_and_run(tmp_path, [HERE / "simulated_grid.cpp"], [*SANITIZERS, "-O0"])


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs a cross compiler and qemu",
)
def test_portable_kernels_on_arm(tmp_path):
    flags = ["-DCHECKED_ISA=portable", "-static"]
    build_and_run(tmp_path, [*CPU_SOURCES, CPU / "portable.cpp"], flags, "aarch64-linux-gnu-g++", ["qemu-aarch64"])
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "portable.o"], text=True)
    assert listing.count("fmla\tv") > 1000 > listing.count("fmadd\ts")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_avx512_kernels_with_emulated_intrinsics(tmp_path):
    flags = ["-DCHECKED_ISA=avx512", "-O1", f"-I{HERE / 'emulated_avx512'}"]
    build_and_run(tmp_path, [*CPU_SOURCES, CPU / "avx512.cpp"], flags)
