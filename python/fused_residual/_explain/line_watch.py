"""Finds the line that writes to a saved tensor through numpy or a pointer, by a look after each of the user's."""

import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from torch._C import DisableTorchFunction
from torch.compiler import is_compiling

from .records import Write, tick
from .sites import Owner, Site, current_site, owner_of
from .snapshots import Snapshot, Snapshots

_FREE_SECONDS = 1.0
_SHARE_OF_RUN = 0.1


class LineWatch:
    """Traces only while such a tensor is saved, within a time budget, and never in place of a debugger."""

    def __init__(self) -> None:
        self._snapshots = Snapshots()
        self._thread = threading.get_ident()
        self._began, self._spent = time.perf_counter(), 0.0
        self._running: Site | None = None
        self._returned = False  # whether its innermost frame has ended

    def add(self, snapshot: Snapshot) -> None:
        if threading.get_ident() != self._thread:
            return
        if sys.gettrace() is None and self._within_budget():
            self._running = None
            self._look()  # whatever changed while nobody was tracing has no known line
            self._running, self._returned = current_site(), False
            for frame in _user_frames():
                frame.f_trace = self._trace
            sys.settrace(self._trace)
        self._snapshots.add(snapshot)

    def discard(self, snapshot: Snapshot) -> None:
        self._snapshots.discard(snapshot)

    def stop(self) -> None:
        if sys.gettrace() == self._trace:
            sys.settrace(None)
            for frame in _user_frames():
                frame.f_trace = None

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if owner_of(frame.f_code.co_filename) is not Owner.USER or is_compiling():
            return None
        self._look()
        if not self._snapshots or not self._within_budget():
            self.stop()
            return None
        self._running, self._returned = current_site(), event == "return"
        return self._trace

    def _look(self) -> None:
        start = time.perf_counter()
        running = self._running
        with DisableTorchFunction():
            for snapshot in self._snapshots:
                op = "numpy" if snapshot.region.is_shared_with_numpy() else "pointer"
                site = running and Site(running.stack[self._returned :], None, running.module)
                snapshot.blame(Write(tick(), site, op) if site else None)
                if snapshot.changed:
                    self.discard(snapshot)
        self._spent += time.perf_counter() - start

    def _within_budget(self) -> bool:
        return self._spent < _FREE_SECONDS + _SHARE_OF_RUN * (time.perf_counter() - self._began)


def _user_frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(None) if owner_of(frame.f_code.co_filename) is Owner.USER]
