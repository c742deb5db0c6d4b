"""setuptools' build backend, with the torch that is already installed in reach.

An extension belongs to one torch build. pip's isolated build would otherwise download the newest, and then replace the
user's with it.
"""

import site
import sys
from importlib import metadata
from typing import Any

from setuptools.build_meta import (  # noqa: F401  (the hooks that need no change)
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)
from toolchain import OLDEST_TORCH


def installed_torch_folder() -> str | None:
    # Isolation takes the target environment off sys.path, but `site` still knows where it is.
    folders = site.getsitepackages()
    if sys.prefix == sys.base_prefix:
        folders.insert(0, site.getusersitepackages())
    return next((str(found.locate_file("")) for found in metadata.distributions(name="torch", path=folders)), None)


TORCH_FOLDER = installed_torch_folder()
if TORCH_FOLDER and TORCH_FOLDER not in sys.path:
    sys.path.append(TORCH_FOLDER)


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if TORCH_FOLDER else [f"torch>={OLDEST_TORCH}"]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
