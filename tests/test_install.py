"""Installing as users do, and what happens when torch changes underneath."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fused_residual as fr
import pytest
import toolchain
import torch

ROOT = Path(__file__).parents[1]
PUBLIC_TORCH = torch.__version__.partition("+")[0]
USE = """
import torch, fused_residual as fr
x = torch.zeros(3, requires_grad=True)
out = fr.FusedTanhResidual(inplace=True)(x * 2, x)
out.sum().backward()
print(torch.__version__, out.grad_fn.name(), x.grad.tolist())
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("route", ["folder", "git", "sdist", "wheel"])
def test_installing_in_a_new_environment(tmp_path, route):
    """Of the last commit. The wheel is built from the sdist."""
    clone, scripts = tmp_path / "clone", tmp_path / "venv" / "bin"
    run("git", "clone", ROOT, clone, cwd=tmp_path)
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    run(scripts / "pip", "install", "--no-compile", f"torch=={PUBLIC_TORCH}", cwd=tmp_path)
    version = run(scripts / "python", "-W", "ignore", "-c", "import torch; print(torch.__version__)", cwd=tmp_path)
    source = {"folder": clone, "git": f"git+{clone.as_uri()}"}.get(route)
    if source is None:
        run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=clone)
        (source,) = clone.glob("dist/*.tar.gz")
    if route == "wheel":
        run(scripts / "pip", "wheel", "--no-deps", "--no-cache-dir", source, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    run(scripts / "pip", "install", "--no-cache-dir", source, cwd=tmp_path)
    shutil.rmtree(clone)
    assert f"{version.strip()} ActResidualBackward [3.0, 3.0, 3.0]" in run(scripts / "python", "-c", USE, cwd=tmp_path)
    assert "cpu_instruction_set" in run(scripts / "fused-residual", "info", cwd=tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"torch": "2.3.0"}, "was built for torch 2.3.0"), ({"cuda": "9.2"}, "was built for CUDA 9.2")],
)
def test_another_torch_gets_the_rebuild_command(tmp_path, change, cause):
    package = shutil.copytree(Path(fr.__file__).parent, tmp_path / "fused_residual")
    record = package / "_build.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    done = subprocess.run([sys.executable, "-c", "import fused_residual"], cwd=tmp_path, capture_output=True, text=True)
    assert cause in done.stderr
    assert "pip install --force-reinstall --no-deps" in done.stderr


def fake_nvcc(folder, major):
    nvcc = folder / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho '#$ _HERE_=/real/root/bin' >&2\necho 'gcc -D__CUDACC_VER_MAJOR__={major}' >&2\n")
    nvcc.chmod(0o755)


def test_a_wrapped_nvcc_gives_its_real_root(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    fake_nvcc(tmp_path, 13)
    assert toolchain.cuda_toolkit("13.2") == Path("/real/root")


@pytest.mark.parametrize(
    ("toolkit", "torch_cuda", "reason"),
    [(13, None, "no CUDA support"), (None, "13.0", "not found"), (12, "13.0", "is for CUDA 12")],
)
def test_a_cpu_only_build_has_a_reason(tmp_path, monkeypatch, toolkit, torch_cuda, reason):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if toolkit:
        fake_nvcc(tmp_path, toolkit)
    with pytest.raises(toolchain.NoCuda, match=reason):
        toolchain.cuda_toolkit(torch_cuda)
