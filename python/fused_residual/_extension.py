"""Loads the compiled extension, once it is known to match the installed torch."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_RECORD = Path(__file__).with_name("_build.json")


def _source() -> str:
    """Where pip took this installation from."""
    for distribution in metadata.distributions(name="fused-residual"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if "url" in origin and not origin["url"].endswith(".whl"):
            editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
            return editable + shlex.quote(("git+" if "vcs_info" in origin else "") + origin["url"])
    return "PATH_OF_THE_SOURCE"


def _rebuild_error(cause: str) -> ImportError:
    command = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps --no-cache-dir {_source()}"
    return ImportError(f"fused_residual {cause}. Rebuild it:\n    {command}")


def _read_record() -> dict[str, Any]:
    if not _RECORD.exists():
        raise _rebuild_error("has not been compiled")
    record: dict[str, Any] = json.loads(_RECORD.read_text())
    if record["torch"].partition("+")[0] != torch.__version__.partition("+")[0]:
        raise _rebuild_error(f"was built for torch {record['torch']}, and torch {torch.__version__} is installed")
    if record["cuda"] and record["cuda"].partition(".")[0] != (torch.version.cuda or "").partition(".")[0]:
        raise _rebuild_error(f"was built for CUDA {record['cuda']}, which torch {torch.__version__} does not use")
    return record


_BUILT = _read_record()

try:
    from . import _C
except ImportError as error:
    if "symbol" not in str(error):
        raise
    raise _rebuild_error(f"was built for another build of torch {torch.__version__}") from None

__all__ = ["_C", "build_info"]


def build_info() -> dict[str, Any]:
    """The torch and CUDA versions built against, the CUDA architectures built for, and the CPU instructions in use."""
    return {**_BUILT, "cpu_instruction_set": _C.cpu_instruction_set()}
