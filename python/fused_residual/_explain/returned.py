"""Finds the tensors in what a model returns: containers, dataclasses, distributions and other objects."""

import dataclasses
from collections.abc import Iterable, Mapping
from types import ModuleType

import torch


def returned_tensors(value: object) -> list[torch.Tensor]:
    found: dict[int, object] = {}
    pending = [value]
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value)] = value
            pending += _parts(value)
    return [value for value in found.values() if isinstance(value, torch.Tensor)]


def _parts(value: object) -> Iterable[object]:
    # What is callable is code or a model, and leads to the rest of the program.
    if isinstance(value, torch.Tensor | ModuleType) or callable(value):
        return ()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):  # it may have slots
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()
