import os
import platform
import subprocess
import sys
from pathlib import Path

import fused_residual as fr
import pytest
import torch

ROOT = Path(__file__).parents[1]
CAPABILITIES = {"portable": "default", "avx2": "avx2", "avx512": "avx512"}
IN_USE = fr.build_info()["cpu_instruction_set"]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a choice")


def run(name, *arguments):
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": CAPABILITIES[name]}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_choice_follows_torch():
    assert CAPABILITIES[IN_USE] == torch.backends.cpu.get_cpu_capability().lower()


@pytest.mark.parametrize("name", [name for name in CAPABILITIES if name != IN_USE])
def test_the_other_instruction_sets(name):
    if list(CAPABILITIES).index(name) > list(CAPABILITIES).index(IN_USE):
        pytest.skip(f"this CPU has no {name}")
    assert f'"{name}"' in run(name, "-m", "fused_residual", "info")
    files = [f"tests/test_{topic}.py" for topic in ("accuracy", "compact", "layouts", "norm")]
    run(name, "-m", "pytest", "-q", "-m", "not cuda and not slow", *files)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_wide_instructions_stay_in_their_namespace(name):
    """The linker keeps one copy of an inline function, and must not be offered one that some CPUs cannot run."""
    objects = list(ROOT.glob(f"build/temp*/torch-{torch.__version__}/{name}/**/{name}.o"))
    if not objects:
        pytest.skip("the object files are not in the checkout")
    listing = subprocess.check_output(["nm", "--demangle", "--extern-only", "--defined-only", objects[0]], text=True)
    functions = [line for line in listing.splitlines() if line.split()[1] in "TW"]
    assert functions
    assert [line for line in functions if f"cpu::{name}::" not in line] == []
