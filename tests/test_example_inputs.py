"""The patcher's runs on its example inputs leave no trace."""

import builtins
import collections
import contextlib
import copy
import dataclasses
import random
import threading
import types

import fused_residual as fr
import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.testing import assert_close


class Running(nn.Module):
    """Runs `step(self, *inputs)`, and then overwrites an activation's result."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
        self.squash, self.step = nn.Tanh(), step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.squash(self.body(self.step(self, *args, **kwargs))).add_(1)


def patch(model, example):
    fr.make_inplace_safe(model, example)
    assert type(model.squash).__name__ == "InplaceSafeTanh"
    return model


def rows(device):
    return torch.randn(6, 4, device=device)


@pytest.mark.parametrize("example", [lambda x: (x, 2.0), lambda x: {"x": x, "scale": 2.0}, lambda x: (x[:, :3],)])
def test_attributes_statistics_and_random_state_are_put_back(device, example):
    def step(self, x, scale=1.0):
        self.calls += 1
        self.log["draws"].append(random.random() + np.random.rand())
        self.recent.append(torch.rand((), generator=self.generator))
        self.seen.add(self.calls)
        self.average = self.average + x.mean(0)
        return x.mul_(scale)

    model = Running(step, calls=0, log={"draws": []}, recent=collections.deque([0], 1), seen=set())
    model.generator = torch.Generator()
    model.register_buffer("average", torch.zeros(4))
    model, x = model.to(device), rows(device)

    def state():
        rngs = torch.get_rng_state(), model.generator.get_state(), random.getstate()[1], np.random.get_state()[1:3]
        return model.state_dict(), x, rngs, model.calls, model.log, list(model.recent), list(model.seen)

    before = copy.deepcopy(state())
    with contextlib.suppress(RuntimeError):  # the last example has the wrong shape
        fr.make_inplace_safe(model, example(x))
    assert_close(state(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks for module in model.modules())


def test_frozen_and_circular_attributes_stay_whole(device):
    circular = []
    circular.append(circular)
    settings = immutable_dict(widths=immutable_list([4, 4]))
    model = patch(Running(lambda self, x: x, settings=settings, circular=circular).to(device), rows(device))
    assert model.settings == {"widths": [4, 4]} and model.circular[0] is circular


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="frozendict is new in Python 3.15")
def test_what_a_frozendict_holds_is_put_back(device):
    def step(self, x):
        self.state["calls"].add_(1)
        self.state["seen"].append(x)
        return x

    state = builtins.frozendict(calls=torch.zeros((), device=device), seen=[])
    patch(Running(step, state=state).to(device), rows(device))
    assert (state["calls"].item(), state["seen"]) == (0, [])


def test_a_read_only_table_is_not_written(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(4, dtype=np.float32))
    with pytest.warns(UserWarning, match="not writable"):
        torch.set_warn_always(True)
        try:
            table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
        finally:
            torch.set_warn_always(False)
    assert patch(Running(lambda self, x: x + self.table, table=table), rows("cpu")).table.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.complex64, torch.bool], ids=str)
def test_a_buffer_of_any_dtype_is_put_back(device, dtype):
    def step(self, x):
        self.table.copy_(torch.zeros(4))
        return x

    model = patch(Running(step, table=torch.ones(4, device=device).to(dtype)).to(device), rows(device))
    assert model.table.tolist() == [1] * 4


def test_gradients_are_put_back(device):
    def step(self, x):
        self.body(x).sum().backward()
        return x

    model = Running(step).to(device)
    linear = model.body[0]
    linear.weight.grad = gradient = torch.ones_like(linear.weight)
    patch(model, rows(device))
    assert linear.weight.grad is gradient and gradient.eq(1).all() and linear.bias.grad is None


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize("holder", [Batch, types.SimpleNamespace])
def test_an_input_object_is_copied(device, holder):
    def step(self, batch):
        batch.x = batch.x.mul_(2)[:, 1:]
        return batch.x

    x = torch.ones(6, 5, device=device, requires_grad=True) * 1
    batch = holder(x=x)
    patch(Running(step).to(device), batch)
    assert batch.x is x and x.eq(1).all()


def test_inputs_keep_their_relations(device):
    def step(self, query, key, owner, guard):
        assert query is key and owner is self and guard is lock
        return query

    model, x, lock = Running(step).to(device), rows(device), threading.Lock()
    patch(model, (x, x, model, lock))


def test_inference_mode_outside_and_inside_the_model(device):
    def step(self, x):
        with torch.inference_mode():
            target = self.squash(x)
        return x + target

    model = Running(step).to(device)
    with torch.inference_mode():
        patch(model, rows(device))
    model(rows(device)).sum().backward()


def test_compiled_parts_run_eagerly(device):
    graphs = []
    model = Running(lambda self, x: x).to(device)
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    patch(model, rows(device))
    assert not graphs
    model(rows(device)).sum().backward()
    assert len(graphs) == 1
