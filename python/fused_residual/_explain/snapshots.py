"""Checksums of tensors' contents that keep neither the tensor nor its memory alive."""

import ctypes
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_functorch_wrapped_tensor

from .overwrites import Saved
from .records import Call, Write, history_of, storage_of


class Region(NamedTuple):
    """The memory that a tensor shows."""

    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: object) -> "Region | None":
        """None unless this is a dense tensor with memory of its own to read."""
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            return None
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor():
            return None
        if _is_wrapper(tensor) or tensor.numel() == 0:
            return None
        if (storage := storage_of(tensor)) is None:
            return None
        offset = int(tensor.storage_offset())
        return cls(weakref.ref(storage), tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def checksum(self) -> int | None:
        """None once the memory is gone."""
        storage = self.storage()
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if storage is None or storage.nbytes() < (last + 1) * self.dtype.itemsize:
            return None
        with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            view = torch.empty(0, dtype=self.dtype, device=storage.device)
            dense = view.set_(storage, self.offset, self.shape, self.strides).contiguous().cpu()
            # Not .numpy(), which would make the user's storage unresizable.
            return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))

    def is_shared_with_numpy(self) -> bool:
        storage = self.storage()
        return storage is not None and storage.device.type == "cpu" and not (storage.resizable() or storage.is_shared())


def _is_wrapper(tensor: Any) -> bool:
    return tensor._python_dispatch or torch._is_functional_tensor(tensor) or is_functorch_wrapped_tensor(tensor)


class Snapshot:
    """What a saved tensor held when it was saved, and the first write that changed it."""

    __slots__ = ("__weakref__", "changed", "checksum", "culprit", "keeper", "region", "saved")

    def __init__(self, tensor: torch.Tensor, region: Region, call: Call, keeper: str, *, is_output: bool) -> None:
        self.saved = Saved(call, history_of(tensor), region.shape, is_output, region.offset)
        self.region, self.keeper = region, keeper
        self.checksum = region.checksum()
        self.changed = False
        self.culprit: Write | None = None

    def differs_from(self, region: Region | None) -> bool:
        return region is not None and region.checksum() not in (None, self.checksum)

    def blame(self, write: Write | None) -> None:
        """Blames the write, or nobody, if the contents have changed since the last look."""
        if not self.changed and self.differs_from(self.region):
            self.changed, self.culprit = True, write


class Snapshots:
    """A weak set that one thread may go through while another adds to it."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()

    def add(self, snapshot: Snapshot) -> None:
        self._by_id[id(snapshot)] = snapshot

    def discard(self, snapshot: Snapshot) -> None:
        self._by_id.pop(id(snapshot), None)

    def __iter__(self) -> Iterator[Snapshot]:
        return (snapshot for reference in self._by_id.valuerefs() if (snapshot := reference()))

    def __len__(self) -> int:
        return len(self._by_id)
