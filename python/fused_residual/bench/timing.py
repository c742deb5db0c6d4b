"""Times the variants of a case in turn, pass after pass, so that a slow spell of the machine hits them all."""

import functools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

MAX_CALLS_PER_PASS = 500


class Timeable(Protocol):
    def prepare(self) -> Sequence[torch.Tensor]: ...

    def step(self, arguments: Sequence[torch.Tensor]) -> None: ...


@functools.cache
def warm_up_allocator() -> None:
    """glibc gives freed memory back to the system until it has seen one large block, as every training run has.

    Without this, a case's time would depend on which cases ran before it, and eager would look worse than it is.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def synchronizer(device: torch.device) -> Callable[[], None]:
    return functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None


def _cache_evictor(device: torch.device) -> Callable[[], object]:
    if device.type != "cuda":
        return lambda: None
    # Reading leaves L2 full of clean lines; writing would leave write-backs for the timed call to pay for.
    return torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device).sum


def interleave(
    timeables: Mapping[str, Timeable], device: torch.device, passes: int, seconds_per_pass: float
) -> Iterator[tuple[str, list[float]]]:
    """Yields a name and the seconds that each of its calls took, once for every pass and name."""
    synchronize, evict_cache = synchronizer(device), _cache_evictor(device)
    shuffler = random.Random(0)
    for _ in range(passes):
        for name in shuffler.sample(list(timeables), len(timeables)):
            prepare, step = timeables[name].prepare, timeables[name].step
            samples: list[float] = []
            deadline = time.perf_counter() + seconds_per_pass
            while not samples or (time.perf_counter() < deadline and len(samples) < MAX_CALLS_PER_PASS):
                arguments = prepare()
                evict_cache()
                synchronize()
                start = time.perf_counter()
                step(arguments)
                synchronize()
                samples.append(time.perf_counter() - start)
                del arguments
            # The first call pays for the state that the previous variant left behind.
            yield name, samples[1:] or samples
