"""Turns tracking on and off, and reports what each backward reveals."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DisableTorchFunction, _autograd

from . import patches
from .deep import Inspector
from .diagnosis import Diagnosis, not_found, silent_findings
from .finding import HEADING, Finding
from .graph import AccumulateGrad, Endpoint, Graph
from .overwrites import FREED, OVERWRITTEN, Mismatch, overwrites_in
from .records import FREED_BY, forget_histories
from .returned import returned_tensors
from .sites import Site, current_site
from .tracker import Tracker

_OTHERS_SHOWN = 3


class Report:
    """What `explain` has found so far, each cause once. The cause of the latest failure comes first."""

    def __init__(self, announce: Callable[[Finding], None] | None = None) -> None:
        self.findings: list[Finding] = []
        self.announce = announce  # told of each new finding, in place of a warning

    def add(self, findings: list[Finding], *, first: bool) -> None:
        new = [finding for finding in findings if finding not in self.findings]
        self.findings[:] = dict.fromkeys(findings + self.findings if first else self.findings + findings)
        if self.announce:
            for finding in new:
                self.announce(finding)


class _Shared:
    """Something that is set up for the first of its users, on any thread, and taken down after the last."""

    def __init__(self, set_up: Callable[[contextlib.ExitStack], None]) -> None:
        self._set_up, self._undo = set_up, contextlib.ExitStack()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                with contextlib.ExitStack() as undo:
                    self._set_up(undo)
                    self._undo = undo.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


def _start_tracking(undo: contextlib.ExitStack) -> None:
    patches.install(_tracker, _around_backward, undo)
    undo.callback(forget_histories)
    undo.callback(_tracker.checkpoints.clear)
    undo.callback(_tracker.backward_sites.clear)
    undo.callback(setattr, _tracker, "recording", False)
    _tracker.recording, _tracker.last_backward_retained = True, False


def _start_inspecting(undo: contextlib.ExitStack) -> None:
    inspector = _tracker.inspector = Inspector()
    undo.callback(inspector.close)
    undo.callback(setattr, _tracker, "inspector", None)
    push = "_push_saved_tensors_default_hooks"
    undo.enter_context(patches.wrapped(_autograd, push, lambda push, *hooks: push(*inspector.wrap_hooks(*hooks))))
    if outer_hooks := _autograd._top_saved_tensors_default_hooks(False):
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(*outer_hooks))


_tracker = Tracker()
_tracking, _inspecting = _Shared(_start_tracking), _Shared(_start_inspecting)
_reports: list[Report] = []


def explain(deep: bool = False) -> contextlib.AbstractContextManager[Report]:
    """Explains the backward errors of the code inside the `with` block, which should include the forward.

    When backward fails because a saved tensor was modified in place, or because its graph was already freed, the
    exception's message gains the lines to blame and a cure. With `deep`, the contents of saved tensors are checked
    too, and each change that PyTorch misses gives a `RuntimeWarning`. `with explain() as report` collects all of
    these in `report.findings`.
    """
    if not isinstance(deep, bool):
        raise TypeError(f"deep must be True or False, not {type(deep).__name__}; use `with explain():` around the code")
    return reporting_to(Report(), deep=deep)


@contextlib.contextmanager
def reporting_to(report: Report, *, deep: bool) -> Iterator[Report]:
    with _tracking, _inspecting if deep else contextlib.nullcontext(), _tracker.on_this_thread():
        _reports.append(report)
        try:
            with admitting_misses():
                yield report
        finally:
            _reports.remove(report)


@contextlib.contextmanager
def admitting_misses() -> Iterator[None]:
    """Says so when one of the two errors comes from no backward that could be followed."""
    try:
        yield
    except RuntimeError as error:
        if _needs_report(error):
            finding = not_found(Mismatch.parse(str(error)))
            _publish([finding], first=True)
            _attach(error, str(finding))
        raise


def find_overwrites(forward: Callable[[], object]) -> list[Finding]:
    """Runs `forward`, and reports each overwritten saved tensor in the graph of the tensors that it returns."""
    with _tracking, _tracker.on_this_thread():
        outputs = returned_tensors(forward())
        with DisableTorchFunction():
            _tracker.settle_functions([])
            return Diagnosis(Graph(outputs)).of_graph()


def _around_backward(
    run: Callable[..., Any],
    outputs: Sequence[Endpoint],
    gradients: object,
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Endpoint],
    *args: Any,
    **kwargs: Any,
) -> Any:
    site, retains = current_site(), retain_graph and not create_graph
    with DisableTorchFunction():
        _tracker.settle_functions([])
    try:
        # The mode is off while it handles `backward`, but hooks and checkpoints run the user's code in there.
        with _tracker.on_this_thread():
            result = run(outputs, gradients, retain_graph, create_graph, inputs, *args, **kwargs)
    except RuntimeError as error:
        if _needs_report(error):
            with DisableTorchFunction():
                retained = retains or _tracker.last_backward_retained
                _attach(error, _explain_failure(str(error), outputs, inputs, site, retained=retained))
        raise
    finally:
        # A gradient that is itself differentiated is part of the forward, and ends no iteration.
        _tracker.backwards += not create_graph or kwargs.get("accumulate_grad", False)
        _tracker.backward_sites.append(site)
        _tracker.last_backward_retained = retains
        if not retain_graph:
            with DisableTorchFunction():
                for node in Graph(outputs, inputs).nodes:
                    if type(node) is not AccumulateGrad:
                        node.metadata.setdefault(FREED_BY, site)
    if _tracker.inspector and _autograd_is_idle():
        _warn_of_silent_changes(_tracker.inspector)
    return result


def _needs_report(error: RuntimeError) -> bool:
    message = str(error)
    return (OVERWRITTEN in message or FREED in message) and HEADING not in message


def _attach(error: RuntimeError, report: str) -> None:
    # In the message rather than in a note, which str() and older notebooks do not show.
    error.args = (f"{str(error).rstrip()}\n\n{report}",)


def _publish(findings: list[Finding], *, first: bool) -> None:
    for report in tuple(_reports):
        report.add(findings, first=first)


def _autograd_is_idle() -> bool:
    return torch._C._current_graph_task_id() == -1


def _explain_failure(
    message: str, outputs: Sequence[Endpoint], inputs: Sequence[Endpoint], site: Site, *, retained: bool
) -> str:
    try:
        graph = Graph(outputs, inputs)
        repeated = any(earlier.place == site.place for earlier in tuple(_tracker.backward_sites))
        diagnosis = Diagnosis(graph, site, repeated=repeated, retained=retained)
        findings = diagnosis.of_error(message, tuple(_tracker.checkpoints))
        if _tracker.inspector:
            raised = {overwrite.saved.history for overwrite in overwrites_in(graph)}
            findings += silent_findings([c for c in _tracker.inspector.take_changes() if c.saved.history not in raised])
    except Exception as problem:  # the user's error must survive a fault of ours
        return f"{HEADING} cannot find the cause, as the search itself failed with {problem!r}"
    _publish(findings, first=True)
    pairs = list(dict.fromkeys((other.saved_at, other.overwritten_at) for other in findings))[1:]
    lines = [f"  also: saved at {saver or '?'}, overwritten at {writer or '?'}" for saver, writer in pairs]
    more = [f"  and {len(lines) - _OTHERS_SHOWN} more"] if len(lines) > _OTHERS_SHOWN else []
    return "\n".join([str(findings[0]), *lines[:_OTHERS_SHOWN], *more])


def _warn_of_silent_changes(inspector: Inspector) -> None:
    if not (changes := inspector.take_changes()):
        return
    with DisableTorchFunction():
        findings = silent_findings(changes)
    _publish(findings, first=False)
    if not any(report.announce for report in tuple(_reports)):
        for finding in findings:
            file, line = finding.overwritten_at or finding.saved_at or ("<unknown>", 0)
            warnings.warn_explicit(str(finding), RuntimeWarning, file, line)
