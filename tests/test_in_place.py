"""The promise that results may be overwritten, and the refusal of writes that cannot be safe."""

import fused_residual as fr
import pytest
import torch
from operations import STOCK, WITHOUT_KERNEL, assert_agree, every_mode, every_operation, fused_function, inputs
from torch import nn

every_module = pytest.mark.parametrize("module", (STOCK | WITHOUT_KERNEL).values(), ids=str)


@every_operation
def test_the_result_may_be_overwritten(device, operation):
    ours, stock = operation.pair(device)
    assert_agree(lambda x, r: ours(x, r).add_(r).relu_(), lambda x, r: (stock(x, r) + r).relu(), *inputs(device))


@every_module
@pytest.mark.parametrize("inplace", [False, True])
def test_an_activation_alone_may_be_added_to(device, module, inplace):
    fused = fr.FusedActResidual(module, inplace)
    assert_agree(lambda x, r: fused(x.clone()).add_(r), lambda x, r: module(x) + r, *inputs(device))


@every_module
def test_x_may_change_after_save(device, module):
    def overwrite_afterwards(x, residual):
        x = x.clone()
        out = fr.act_residual(x, residual, module, strategy="save")
        x.zero_()
        return out

    assert_agree(overwrite_afterwards, lambda x, r: module(x) + r, *inputs(device))


@pytest.mark.parametrize("hooks", [torch.enable_grad, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("norm", [False, True])
def test_a_changed_x_raises_under_recompute(device, hooks, norm):
    leaf, residual = inputs(device, torch.float32)
    x = leaf.clone()
    fused = fr.FusedNormActResidual(nn.BatchNorm1d(3), "tanh").to(device) if norm else fr.FusedTanhResidual()
    with hooks():
        out = fused(x, residual)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_in_place_module_without_a_kernel_leaves_x_alone(device):
    x, _ = inputs(device)
    assert_agree(lambda x: fr.act_residual(x, x, nn.Hardswish(inplace=True)), lambda x: nn.Hardswish()(x) + x, x)


@pytest.mark.parametrize("inplace", [True, "residual"])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_the_write_is_one_new_version(device, inplace, context):
    x, residual = (tensor.clone() for tensor in inputs(device))
    target, other = (x, residual) if inplace is True else (residual, x)
    earlier = target.sin()
    with context():
        assert fr.tanh_residual(x, residual, inplace=inplace) is target
    assert (target._version, other._version) == (1, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.sum().backward()


@every_mode
@pytest.mark.parametrize("name", ["tanh", "relu"])
def test_views_as_operands(device, inplace, strategy, name):
    def through_views(function, assign):
        def run(first, second):
            first, second = first.clone(), second.clone()
            x, residual = first[1:, :, ::2], second.transpose(0, 1)[:, 1:, 2:]
            out = function(x.clone() if assign else x, residual)
            if assign and inplace:
                (x if inplace is True else residual).copy_(out)
            return torch.cat([first.flatten(), second.flatten(), out.flatten()])

        return run

    ours = through_views(fused_function(name, inplace=inplace, strategy=strategy), assign=False)
    assert_agree(ours, through_views(lambda x, r: STOCK[name](x) + r, assign=True), *inputs(device))


def test_a_tensor_adds_its_own_activation(device):
    def ours(x):
        x = x.clone()
        return fr.tanh_residual(x, x, inplace="residual")

    assert_agree(ours, lambda x: x + x.tanh(), inputs(device)[0])


@pytest.mark.parametrize("split", [lambda t: (t[:, :3], t[:, 3:]), lambda t: (t[:, ::2], t[:, 1::2])])
def test_interleaved_halves_of_one_tensor_do_not_overlap(device, split):
    whole = torch.randn(4, 6, 5, device=device, requires_grad=True)
    assert_agree(
        lambda t: fr.tanh_residual(*split(t.clone()), inplace="residual"),
        lambda t: split(t)[0].tanh() + split(t)[1],
        whole,
    )


REFUSED = {
    "leaf": (lambda t: (t.requires_grad_(), t.detach() + 1), "leaf Variable"),
    "view of a leaf": (lambda t: (t.requires_grad_()[1:], t.detach()[1:] + 1), "view of a leaf"),
    "one of several views": (lambda t: (t.requires_grad_().clone().unbind()[0], t.detach()[0]), "multiple views"),
    "expanded": (lambda t: (t[:1].expand(4, 4), t + 1), "single memory location"),
    "unfolded": (lambda t: (t.view(-1).unfold(0, 4, 2), t[0] + 1), "single memory location"),
    "shifted": (lambda t: (t[1:], t[:-1]), "overlap"),
    "strided and shifted": (lambda t: (t[1:, ::2], t[:-1, ::2]), "overlap"),
    "transposed": (lambda t: (t, t.T), "overlap"),
    "its own row": (lambda t: (t, t[:1].expand(4, 4)), "overlap"),
    "too small": (lambda t: (t[0], t + 1), r"shape \[4, 4\]"),
    "mismatched": (lambda t: (t, t[:3] + 1), "must match the size"),
    "another device": (lambda t: (t, t.to("meta")), "same device"),
    "integer": (lambda t: (t.long(), t), "type"),
    "complex operand": (lambda t: (t, t * 1j), "type"),
}


@pytest.mark.parametrize("inplace", [True, "residual"])
@pytest.mark.parametrize("case", REFUSED)
def test_an_unsafe_write_is_refused_untouched(device, inplace, case):
    make, message = REFUSED[case]
    target, other = make(torch.randn(4, 4, device=device))
    before = target.detach().clone()
    with pytest.raises(RuntimeError, match=message):
        fr.tanh_residual(*((target, other) if inplace is True else (other, target)), inplace=inplace)
    assert torch.equal(target, before)


def test_ambiguous_or_impossible_sharing_is_refused(device):
    x = inputs(device)[0].clone()
    with pytest.raises(RuntimeError, match="inplace='residual'"):
        fr.tanh_residual(x, x, inplace=True)
    with pytest.raises(ValueError, match="shares memory"):
        fr.tanh_residual(x, x, inplace="residual", strategy="recompute")
    assert x._version == 0


def test_an_inference_tensor_is_refused_outside_inference_mode(device):
    with torch.inference_mode():
        x = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        fr.tanh_residual(x, None, inplace=True)
    assert x.tolist() == [1] * 4
