"""`explain` changes no result, hides no error, and holds on to nothing."""

import gc
import linecache
import sys
import threading
import weakref

import pytest
import torch
from explain_support import check, run
from fused_residual._explain import diagnosis, explain
from torch import nn
from torch.overrides import _get_current_function_mode_stack

either_depth = pytest.mark.parametrize("deep", [False, True])


def overwrite():
    y = torch.randn(3, requires_grad=True).tanh()  # <- saves
    y += 1  # <- overwrites
    y.sum().backward()


def assert_same_inside(compute, deep):
    torch.manual_seed(0)
    expected = compute()
    torch.manual_seed(0)
    with explain(deep=deep) as report:
        actual = compute()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert report.findings == []


@either_depth
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_keeps_its_inference_path(deep):
    def compute():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
        encoder(x, src_key_padding_mask=padding).square().sum().backward()
        with torch.no_grad():
            return encoder.eval()(x, src_key_padding_mask=padding), [p.grad for p in encoder.parameters()]

    assert_same_inside(compute, deep)


@either_depth
def test_function_transforms(deep):
    def loss(x):
        return x.sin().mul_(2).square().sum()

    def compute():
        x = torch.randn(2, 3)
        return (
            torch.func.vmap(torch.func.grad(loss))(x),
            torch.func.hessian(loss)(x),
            torch.func.functionalize(loss)(x),
            torch.autograd.functional.jacobian(loss, x, vectorize=True),
        )

    assert_same_inside(compute, deep)


@either_depth
def test_compiled_model(deep):
    def compute():
        torch.compiler.reset()
        net = nn.Sequential(nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 2, 8, dropout=0))
        torch.compile(net, backend="aot_eager", fullgraph=True)(torch.randn(3, 4)).square().sum().backward()
        return [parameter.grad for parameter in net.parameters()]

    assert_same_inside(compute, deep)


def test_input_of_a_compiled_function_overwritten():
    def program():
        x = torch.randn(3, requires_grad=True) * 1
        y = torch.compile(lambda t: t.sin(), backend="aot_eager")(x)  # <- saves
        x += 1  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite")


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_overwrite_met_while_compiling_is_admitted():
    compiled = torch.compile(lambda x: x.tanh().add_(x), backend="aot_eager")
    with pytest.raises(RuntimeError, match="TORCH_COMPILE_DISABLE"), explain() as report:
        compiled(torch.randn(3, requires_grad=True)).sum().backward()
    assert [(finding.saved_at, finding.overwritten_at) for finding in report.findings] == [(None, None)]


def test_subclass_sees_only_the_programs_own_calls():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.randn(3, requires_grad=True).as_subclass(Logged)
    with explain(deep=True):
        x.sin().add_(1)
    assert seen == ["sin", "add_"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.backward(),
        lambda x: torch.autograd.grad(x.sum(), ["not a tensor"]),
        lambda x: torch.autograd.grad(x.sum(), torch.ones(1, requires_grad=True)),
        lambda x: x.add_(1),
    ],
)
def test_other_errors_pass_unchanged(mistake):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises((RuntimeError, TypeError)) as plain:
        mistake(x)
    with pytest.raises(plain.type) as tracked, explain() as report:
        mistake(x)
    assert (tracked.value.args, report.findings) == (plain.value.args, [])


def test_a_fault_in_the_search_does_not_hide_the_error(monkeypatch):
    monkeypatch.setattr(diagnosis, "Names", None)
    _, error = run(overwrite)
    assert "modified by an inplace operation" in str(error)
    assert "cannot find the cause" in str(error)


def test_nested_blocks_explain_once_and_leave_nothing_behind():
    def hooks():
        return torch.autograd._engine_run_backward, threading.Thread._bootstrap_inner, dict(vars(nn.MultiheadAttention))

    before = hooks()
    with explain() as outer:
        inner, error = run(overwrite, deep=True)
        assert str(error).count("cure:") == 1
        check(overwrite, "forward-overwrite")
    assert outer.findings == inner
    assert (hooks(), _get_current_function_mode_stack()) == (before, [])
    with pytest.raises(RuntimeError) as plain:
        overwrite()
    assert "cure:" not in str(plain.value)


def test_use_as_a_bare_decorator_is_refused():
    with pytest.raises(TypeError, match="deep must be True or False"):
        explain(overwrite)


def test_notebook_cell(monkeypatch):
    name, cell = "<ipython-input-3-0a1b>", "y = torch.ones(2, requires_grad=True).exp()\ny *= 2\ny.sum().backward()\n"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
    findings, _ = run(lambda: exec(compile(cell, name, "exec"), {"torch": torch}))
    assert (findings[0].saved_at, findings[0].overwritten_at) == ((name, 1), (name, 2))
    assert "`y = y * 2`" in findings[0].cure


@either_depth
@pytest.mark.parametrize("fails", [False, True])
def test_no_tensor_is_kept_alive(deep, fails):
    gc.disable()  # a reference cycle would also delay freeing
    try:
        with explain(deep=deep) as report:
            net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
            y = net(torch.randn(3, 4))
            references = [weakref.ref(one) for one in (y, y.untyped_storage(), net, net[0].weight.untyped_storage())]
            if fails:
                y += 1
            try:
                y.sum().backward()
            except RuntimeError:
                assert len(report.findings) == 1
            del y, net
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@either_depth
@pytest.mark.parametrize("steps", [1_500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_bounded(deep, steps):
    net = nn.Linear(2, 2)
    opt, x = torch.optim.SGD(net.parameters(), 0.01), torch.randn(2)

    def blocks_after(count):
        for _ in range(count):
            opt.zero_grad()
            net(x).relu_().square().sum().backward()
            opt.step()
        gc.collect()
        # The type cache holds up to 4,096 attribute names, and fills slowly.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return sys.getallocatedblocks()

    with explain(deep=deep):
        warm = blocks_after(1_500)
        assert blocks_after(steps) - warm < 100
