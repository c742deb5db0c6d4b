"""Random programs of views, shared operands, our operations and later writes, against an out-of-place twin.

The twin never writes in place. It holds each storage as one flat tensor and each view as indices into it.
"""

import random
from collections import Counter
from dataclasses import dataclass

import fused_residual as fr
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from operations import MODES, STOCK

VIEWS = [
    lambda t: t.transpose(0, 1),
    lambda t: t[1:],
    lambda t: t[:-1],
    lambda t: t[:, ::2],
    lambda t: t[:, 1::2],
    lambda t: t[:, :2],
    lambda t: t[:, -2:],
    lambda t: t[:1],
    lambda t: t[:1].expand(t.shape),
    lambda t: t[0].unfold(0, min(2, t.shape[1]), 1),
    lambda t: t.view(t.shape),
]
EXPECTED_REFUSALS = (
    "modified by an inplace operation",
    "memory location",
    "overlap",
    "shares memory",
    "must match the size",
    "cannot write a result of shape",
)
KINDS = ["view", "view", "fused", "fused", "fused", "scale", "sine"]
CHOICES = 2**16


@dataclass
class Value:
    real: torch.Tensor
    storage: int
    indices: torch.Tensor


class Program:
    def __init__(self, device):
        self.device = device
        self.leaves = [torch.randn(4, 4, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]
        self.storages, self.values, self.outcomes = [], [], Counter()
        for leaf in self.leaves:
            self.add(leaf.clone(), leaf)

    def add(self, real, twin):
        self.storages.append(twin.flatten())
        indices = torch.arange(twin.numel(), device=self.device).view(twin.shape)
        self.values.append(Value(real, len(self.storages) - 1, indices))

    def twin(self, value):
        return self.storages[value.storage][value.indices]

    def write(self, value, twin):
        self.storages[value.storage] = self.storages[value.storage].index_put((value.indices,), twin)

    def refused(self, error):
        assert any(reason in str(error) for reason in EXPECTED_REFUSALS), error

    def step(self, kind, first, second, option):
        a, b = (self.values[-1 - index % len(self.values)] for index in (first, second))
        if kind == "view":
            view = VIEWS[option % len(VIEWS)]
            if view(a.indices).numel():
                self.values.append(Value(view(a.real), a.storage, view(a.indices)))
        elif kind == "sine":
            self.add(a.real.sin(), self.twin(a).sin())
        elif kind == "scale":
            if len(a.indices.unique()) == a.indices.numel():
                a.real.mul_(-0.75)
                self.write(a, self.twin(a) * -0.75)
        else:
            self.fused(a, None if option % 5 == 0 else b, option // 5)

    def fused(self, x, residual, option):
        activation = list(STOCK.values())[option % len(STOCK)]
        inplace, strategy = MODES[option // len(STOCK) % len(MODES)]
        if residual is None and inplace == "residual":
            return
        versions = [value.real._version for value in self.values]
        try:
            out = fr.act_residual(x.real, residual and residual.real, activation, inplace=inplace, strategy=strategy)
        except (RuntimeError, ValueError) as error:
            # A stray write would also show in the values compared at the end.
            self.refused(error)
            assert versions == [value.real._version for value in self.values]
            self.outcomes["calls refused"] += 1
            return
        self.outcomes["calls made"] += 1
        result = activation(self.twin(x)) + (self.twin(residual) if residual else 0)
        if inplace:
            self.write(x if inplace is True else residual, result)
        else:
            self.add(out, result)

    def check(self):
        real = torch.cat([value.real.flatten() for value in self.values])
        twin = torch.cat([self.twin(value).flatten() for value in self.values])
        assert torch.allclose(real, twin, rtol=1e-10, atol=1e-10)
        weights = torch.randn_like(twin)
        try:
            actual = torch.autograd.grad(real, self.leaves, weights)
        except RuntimeError as error:
            self.refused(error)
            return self.outcomes + Counter(["backward raised"])
        assert torch.allclose(
            torch.stack(actual), torch.stack(torch.autograd.grad(twin, self.leaves, weights)), 1e-9, 1e-9
        )
        return self.outcomes + Counter(["gradients matched"])


def run(steps, device):
    program = Program(device)
    for step in steps:
        program.step(*step)
    return program.check()


def test_programs_match_their_twins_or_raise(device):
    outcomes = Counter()
    choice = st.integers(0, CHOICES - 1)

    @seed(0)
    @settings(max_examples=1000, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.sampled_from(KINDS), choice, choice, choice), min_size=2, max_size=8))
    def check(steps):
        torch.manual_seed(0)
        outcomes.update(run(steps, device))

    check()
    assert outcomes["gradients matched"] > 2 * outcomes["backward raised"] > 0
    assert outcomes["calls made"] > outcomes["calls refused"] > 0


@pytest.mark.slow
def test_a_million_programs():
    """Drawn directly, because Hypothesis spends longer on drawing a program than running it takes."""
    draw, outcomes = random.Random(0), Counter()
    for _ in range(1_000_000):
        steps = [(draw.choice(KINDS), *(draw.randrange(CHOICES) for _ in range(3))) for _ in range(draw.randint(2, 8))]
        try:
            outcomes += run(steps, "cpu")
        except Exception as error:
            error.add_note(f"program: {steps}")
            raise
    print(dict(outcomes))
    assert outcomes["gradients matched"] > 2 * outcomes["backward raised"]
