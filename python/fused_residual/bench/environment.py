"""The machine and software of a run, with nothing that identifies the host or its user."""

import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

from . import BenchError
from .results import Environment

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best one present. A GPU becomes the current device."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if match is None:
        raise BenchError(f"unknown device {name!r}; use cpu, cuda or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise BenchError(f"device {name} is not available: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def describe(device: torch.device, suite: str) -> Environment:
    cpu = _cpu_model()
    return Environment(
        suite=suite,
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        device_type=device.type,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        cpu=cpu,
        instruction_set=torch.backends.cpu.get_cpu_capability(),
        threads=torch.get_num_threads(),
        huge_pages=_huge_pages(),
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        torch=str(torch.__version__),
        fused_residual=_package_version(),
        commit=_commit(),
    )


def machine_slug(environment: Environment) -> str:
    """A directory name such as `nvidia-h100-80gb-hbm3` or `amd-epyc-avx2`."""
    name = environment.device
    if environment.device_type == "cpu":
        name += f" {environment.instruction_set}"
    return "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", name.lower())))


def _find_in_file(path: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(path).read_text(), re.MULTILINE) if Path(path).exists() else None
    return match[1].strip() if match else None


def _cpu_model() -> str:
    return _find_in_file("/proc/cpuinfo", r"^model name\s*:(.+)$") or platform.processor() or platform.machine()


def _huge_pages() -> str:
    policy = _find_in_file("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]") or "unknown"
    return policy + (", THP_MEM_ALLOC_ENABLE=1" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "")


def _package_version() -> str:
    try:
        return importlib.metadata.version("fused-residual")
    except importlib.metadata.PackageNotFoundError:
        return "source tree"


def _commit() -> str:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(PACKAGE_DIRECTORY), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    try:
        # An installed copy may lie inside the user's own repository, whose commit says nothing about ours.
        git("ls-files", "--error-unmatch", "__init__.py")
        changed = git("status", "--porcelain", "--untracked-files=no", "--", ":/", ":(top,exclude)results")
        return git("rev-parse", "--short=12", "HEAD") + ("-modified" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
