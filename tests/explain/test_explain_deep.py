"""Wrong gradients that PyTorch does not report, and legal code that resembles them."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import fused_residual as fr
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from explain_support import check, run
from fused_residual._explain import explain
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

either_checkpoint = pytest.mark.parametrize("reentrant", [True, False])


def leaf():
    return torch.randn(3, 4, requires_grad=True)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def check_silent(program, **words):
    assert run(program) == ([], None)
    return check(program, "silent", deep=True, **words)


def test_weight_clipping_through_data():
    def program():
        net = mlp()
        loss = net(torch.randn(3, 4)).sum()  # <- saves
        for parameter in net.parameters():
            parameter.data.clamp_(-0.01, 0.01)  # <- overwrites
        loss.backward()

    check_silent(program, tensor="parameter `net.2.weight`", cure="after this backward")


def test_assignment_to_data():
    def program():
        weight = nn.Parameter(torch.randn(3, 4))
        loss = (leaf() * weight).sum()  # <- saves
        weight.data = weight.data * 2  # <- overwrites
        loss.backward()

    check_silent(program)


def test_only_the_write_that_touched_the_saved_part_is_blamed():
    def program():
        table = torch.randn(2, 4)
        loss = (leaf() * table[0]).sum()  # <- saves
        table.data[1] = 0
        table.data[0] = table[0].flip(0)  # <- overwrites
        loss.backward()

    check_silent(program)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_fused_optimizer(optimizer):
    def program():
        net = mlp()
        opt = optimizer(net.parameters(), 0.1, fused=True)
        loss = net(torch.randn(3, 4)).sum()  # <- saves
        loss.backward(retain_graph=True)
        opt.step()  # <- overwrites
        loss.backward()

    check_silent(program, tensor="parameter `net.2.weight`")


def test_running_statistics_used_in_eval_and_then_updated():
    def program():
        norm = nn.BatchNorm1d(4).eval()
        loss = norm(leaf()).square().sum()  # <- saves
        norm.train()(torch.randn(8, 4))  # <- overwrites
        loss.backward()

    check_silent(program, tensor="buffer `norm.running_", cure="running statistics")


@pytest.mark.parametrize("outside", [False, True])
def test_offloading_hooks_hide_an_add(outside):
    def program():
        with contextlib.nullcontext() if outside else save_on_cpu():
            y = leaf().tanh()  # <- saves
        y += 1  # <- overwrites
        y.sum().backward()

    with save_on_cpu() if outside else contextlib.nullcontext():
        check_silent(program, cure="`y = y + 1`")


@either_checkpoint
def test_weights_stepped_before_a_checkpoint_recomputes(reentrant):
    def program():
        net = mlp()
        opt = torch.optim.SGD(net.parameters(), 0.1)
        net(leaf()).sum().backward()
        loss = checkpoint(net, leaf(), use_reentrant=reentrant).sum()  # <- saves
        opt.step()  # <- overwrites
        loss.backward()

    check_silent(program, tensor="parameter `net.")


def test_checkpoint_that_recomputes_something_else():
    def program():
        scale = [1.0]
        loss = checkpoint(lambda x: (x * scale[0]).sin(), leaf(), use_reentrant=False).sum()  # <- saves
        scale[0] = 2.0
        loss.backward()

    assert "cannot tell" in str(check_silent(program, cure="other values"))


def test_numpy_view_of_an_activation():
    def program():
        y = leaf().sigmoid()  # <- saves
        picture = y.detach().numpy()
        np.clip(picture, 0.49, 0.51, out=picture)  # <- overwrites
        y.sum().backward()

    check_silent(program, cure="numpy")
    assert sys.gettrace() is None


def test_result_of_an_in_place_activation_on_a_view():
    def program():
        y = nn.Linear(4, 4)(torch.randn(2, 3, 4)).relu_()  # <- saves
        y.data.sub_(1)  # <- overwrites
        y.sum().backward()

    check_silent(program)


def test_write_through_the_storage():
    def program():
        y = leaf().sigmoid()  # <- saves
        y.untyped_storage().fill_(0)  # <- overwrites
        y.sum().backward()

    check_silent(program, cure="bypasses")


def test_numpy_write_under_a_debugger_still_names_the_saving_line():
    def program():
        array = np.ones(4, "float32")
        loss = (leaf() * torch.from_numpy(array)).sum()  # <- saves
        array[0] = 2
        loss.backward()

    def debugger(*_):
        return None

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert "cannot tell" in str(check_silent(program))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)


def test_input_of_the_fused_op_changed_through_data():
    def program():
        x, skip = leaf(), leaf()
        y = fr.act_residual(x, skip, "tanh", strategy="recompute")  # <- saves
        skip.data.zero_()
        x.data.zero_()  # <- overwrites
        y.sum().backward()

    check_silent(program)
    assert len(run(program, deep=True)[0]) == 1


def test_each_cause_warns_once():
    with pytest.warns(RuntimeWarning, match="fused_residual.explain: silent") as caught, explain(deep=True) as report:
        for _ in range(5):
            y = leaf().tanh()
            y.data.add_(1)
            y.sum().backward()
    assert len(caught) == len(report.findings) == 1


def norm_layers_run_twice():
    for norm in (nn.BatchNorm1d(3), nn.InstanceNorm1d(3, affine=True, track_running_stats=True)):
        for context in (contextlib.nullcontext, save_on_cpu):
            with context():
                loss = sum(norm(torch.randn(2, 3, 4, requires_grad=True)).square().sum() for _ in range(2))
            loss.backward()


def checkpointed_training():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(0.5), nn.Linear(4, 4))
    opt = torch.optim.Adam(net.parameters(), fused=True)
    for reentrant in (True, False, True, False):
        sum(checkpoint(net, leaf(), use_reentrant=reentrant).square().sum() for _ in range(2)).backward()
        opt.step()


def compressing_hooks():
    with saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float().mul_(1)):
        y = leaf().tanh()
    y += 1
    y.sum().backward()


def perturbed_and_restored():
    net = mlp()
    loss = net(leaf()).sum()
    kept = net[2].weight.detach().clone()
    net[2].weight.data.add_(1)
    net[2].weight.data.copy_(kept)
    loss.backward()


def changed_only_where_backward_does_not_look():
    a, b, conv = leaf(), leaf(), nn.Conv1d(3, 3, 1)
    unused = b.tanh()
    loss = (a.tanh() + unused + conv(torch.randn(3, 4))).sum()
    unused.data.zero_()
    conv.weight.data.zero_()
    torch.autograd.grad(loss, [a, conv.weight])


def backward_that_reuses_its_saved_tensor():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.doubled = 2 * x
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.doubled.mul_(grad)

    Square.apply(leaf()).sum().backward()


def numpy_buffer_refilled_after_backward():
    net, buffer = mlp(), np.zeros((3, 4), "float32")
    for step in range(3):
        buffer[:] = step
        net(torch.from_numpy(buffer)).sum().backward()


def unusual_tensors():
    x = leaf()
    (x * torch.nan).square().sum().backward()
    (x.bfloat16().t()[::2].expand(2, -1, -1).square().sum() + x[:0].square().sum()).backward()
    torch.fft.fft(x).conj().square().abs().sum().backward()
    torch.sparse.mm(torch.eye(3).to_sparse().mul_(2), x).square().sum().backward()
    F.embedding(torch.tensor([0]), x.detach().requires_grad_(), sparse=True).square().sum().backward()
    torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged).sin().values().sum().backward()
    torch.randn(3, device="meta", requires_grad=True).tanh().sum().backward()
    nn.LazyLinear(2)(x).square().sum().backward()
    with torch.inference_mode():
        torch.ones(3).add_(1)
    with torch.autocast("cpu"):
        mlp()(x).sum().backward()


def reparametrised_layers():
    for wrap in (nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm):
        layer = wrap(nn.Linear(4, 4))
        (layer(leaf()) * layer(leaf())).sum().backward()


def layers_with_workspaces():
    lstm, attention = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8)

    def block(x):
        return attention(F.rrelu(lstm(x[:, None])[0], training=True)).square().sum()

    for loss in (block(leaf()), checkpoint(block, leaf(), use_reentrant=False)):
        loss.backward(retain_graph=True)
        loss.backward()
    with save_on_cpu():
        block(leaf()).backward()


def threads_that_share_a_model():
    net = mlp()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: net(leaf()).norm().backward(), range(40)))


def closure_optimizer():
    net = mlp()
    torch.optim.LBFGS(net.parameters(), max_iter=3).step(
        lambda: (loss := net(torch.ones(4)).square().sum(), loss.backward())[0]
    )


def fused_ops_in_place():
    x, skip, norm = leaf() * 1, leaf() * 1, nn.BatchNorm2d(4)
    y = fr.act_residual(x, skip, "silu", strategy="save")
    x.data.zero_()
    y = fr.act_residual(y, skip, "tanh", inplace=True)
    y = fr.act_residual(y, skip, "relu", inplace="residual").mul_(2)
    blocks = [fr.norm_act_residual(torch.randn(2, 4, 3, 3), None, norm, "relu").add_(1) for _ in range(2)]
    (y.sum() + sum(blocks).sum()).backward()


@pytest.mark.parametrize(
    "program",
    [
        norm_layers_run_twice,
        checkpointed_training,
        compressing_hooks,
        perturbed_and_restored,
        changed_only_where_backward_does_not_look,
        backward_that_reuses_its_saved_tensor,
        numpy_buffer_refilled_after_backward,
        unusual_tensors,
        reparametrised_layers,
        layers_with_workspaces,
        threads_that_share_a_model,
        closure_optimizer,
        fused_ops_in_place,
    ],
)
def test_legal_code_is_left_alone(program):
    assert run(program, deep=True) == ([], None)
