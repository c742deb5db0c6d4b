"""Writes to activations, inputs and buffers: each way to write, and each way to save."""

import importlib
import threading

import fused_residual as fr
import pytest
import torch
import torch.nn.functional as F
from explain_support import check, marked, run
from torch import nn
from torch.utils.checkpoint import checkpoint


def leaf(*shape):
    return torch.randn(shape or (3, 4), requires_grad=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)  # <- overwrites
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


cube = Cube.apply


def test_mask():
    def program():
        mask = torch.rand(3, 4) > 0.5
        y = leaf().masked_fill(mask, 0)  # <- saves
        mask |= torch.rand(3, 4) > 0.5  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="`mask`", cure="`mask = mask | (torch.rand(3, 4) > 0.5)`")


def test_a_part_of_a_complex_tensor():
    def program():
        spectrum = torch.fft.rfft(leaf()).exp()  # <- saves
        spectrum.real.clamp_(min=0)  # <- overwrites
        spectrum.abs().sum().backward()

    check(program, "forward-overwrite", cure="`spectrum = spectrum.clone()`")


def test_code_without_source():
    code = compile("gate = leaf().exp()\ngate *= 2\ngate.sum().backward()", "<timed cell>", "exec")
    (finding,), _ = run(lambda: exec(code, {"leaf": leaf}))
    assert finding.overwritten_at == ("<timed cell>", 2)
    assert "`gate = gate.clone()`" in finding.cure


def test_one_index_of_several():
    def program():
        rows, columns = torch.tensor([0, 1]), torch.tensor([2, 3])
        y = leaf()[rows, columns]  # <- saves
        rows.clone().add_(1)
        columns.sub_(1)  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="`columns`", cure="`sub` in place of `sub_`")


def test_write_before_the_save_is_not_blamed_nor_is_a_later_one():
    def program():
        x = leaf() * 1
        x += 1
        y = x.sin()  # <- saves
        x *= 2  # <- overwrites
        x -= 1
        y.sum().backward()

    check(program, "forward-overwrite")


def test_first_write_is_remembered_after_many_more():
    def program():
        y = leaf().tanh()  # <- saves
        torch.neg_(y)  # <- overwrites
        for _ in range(50):
            y += 1
        y.sum().backward()

    check(program, "forward-overwrite", cure="`y = y.clone()`")


def test_augmented_assignment_to_a_slice_needs_a_clone():
    def program():
        y = leaf().sigmoid()  # <- saves
        y[:, :2] *= 2  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", cure="`y = y.clone()`")


def test_in_place_activation_on_a_view():
    def program():
        y = nn.Linear(4, 4)(torch.randn(2, 3, 4))
        y = F.relu(y, inplace=True)  # <- saves
        y += 1  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", cure="act_residual")


def test_operand_of_an_in_place_operation_on_a_view():
    def program():
        y, scale, unrelated = leaf() * 1, torch.rand(4), torch.rand(4)
        y[0].mul_(scale)  # <- saves
        y[1] = unrelated
        unrelated.zero_()
        scale.zero_()  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="`scale`", cure="`scale = scale.clone()`")


def test_operation_that_overwrites_its_own_operand():
    def program():
        y = leaf() * 1
        y[0].mul_(y[1])  # <- saves  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="kept by `mul_`", cure="a clone of the other operand")


def test_write_through_detach():
    def program():
        y = leaf().exp()  # <- saves
        y.detach().t().clamp_(max=1)  # <- overwrites
        torch.autograd.backward([y.sum()])

    check(program, "forward-overwrite")


def test_tuple_of_outputs_as_out():
    def program():
        values, order = torch.randn(3, 4).sort()
        y = leaf().gather(1, order)  # <- saves
        torch.sort(torch.randn(3, 4), out=(values, order))  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", cure="`out=`")


def test_foreach_write():
    def program():
        y = leaf().tanh()  # <- saves
        torch._foreach_mul_([leaf() * 1, y], 2.0)  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite")


def test_custom_function_bound_before_explain_began():
    def program():
        x = leaf() * 1
        y = cube(x)  # <- saves
        x.relu_()  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="`Cube`")


def test_custom_function_that_declares_a_write():
    findings, _ = run(lambda: DoubleInPlace.apply(leaf().tanh()).sum().backward())
    assert findings[0].overwritten_at == marked(DoubleInPlace, "overwrites")


def test_gradient_penalty():
    def program():
        x = leaf()
        (slope,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
        size = slope.norm(dim=1)  # <- saves
        size -= 1  # <- overwrites
        torch.autograd.grad(size.square().sum(), x)

    check(program, "forward-overwrite")


def test_branch_that_backward_does_not_run_is_left_out():
    def program():
        a, b = leaf(), leaf()
        wanted = a.tanh()  # <- saves
        other = b.tanh()
        other += 1
        wanted += 1  # <- overwrites
        torch.autograd.grad((wanted + other).sum(), a)

    check(program, "forward-overwrite")
    assert len(run(program)[0]) == 1


def test_further_overwrites_follow_the_cause():
    def program():
        a = leaf().tanh()
        a += 1
        b = (a * 2).sigmoid()  # <- saves
        b += 1  # <- overwrites
        b.sum().backward()

    check(program, "forward-overwrite")
    findings, error = run(program)
    assert len(findings) == 2
    assert f"also: saved at {findings[1].saved_at}" in str(error)


def test_reentrant_checkpoint_is_explained_once():
    def program():
        def block(x):
            y = x.tanh()  # <- saves
            y += x  # <- overwrites
            return y

        checkpoint(block, leaf(), use_reentrant=True).sum().backward()

    check(program, "forward-overwrite")
    assert str(run(program)[1]).count("cure:") == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_add_onto_the_input_of_a_checkpoint(reentrant):
    def program():
        x = leaf() * 1
        y = checkpoint(nn.Linear(4, 4), x, use_reentrant=reentrant)  # <- saves
        z = checkpoint(nn.Linear(4, 4), y, use_reentrant=reentrant)
        x += z  # <- overwrites
        x.sum().backward()

    check(program, "forward-overwrite", tensor="`x`", cure="`x = x + z`")


def test_inside_a_function_transform():
    def program():
        def loss(x):
            y = x.tanh()  # <- saves
            y += 1  # <- overwrites
            return y.sum()

        torch.func.grad(loss)(torch.randn(3))

    check(program, "forward-overwrite")


def test_sparse_tensor():
    def program():
        adjacency = torch.eye(3).to_sparse()
        y = torch.sparse.mm(adjacency, leaf())  # <- saves
        adjacency.mul_(2)  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="`adjacency`")


def test_write_in_a_backward_hook():
    def program():
        y = leaf().tanh()  # <- saves

        def hook(_):
            y.detach().zero_()  # <- overwrites

        y.register_hook(hook)
        y.sum().backward()

    check(program, "forward-overwrite")


def test_write_on_another_thread():
    def program():
        batch = torch.randn(3, 4)

        def prefetch():
            batch.normal_()  # <- overwrites

        y = nn.Linear(4, 1)(batch)  # <- saves
        thread = threading.Thread(target=prefetch)
        thread.start()
        thread.join()
        y.sum().backward()

    check(program, "forward-overwrite")


def test_write_in_an_installed_package(tmp_path, monkeypatch):
    library = tmp_path / "site-packages" / "tidy_scores.py"
    library.parent.mkdir()
    library.write_text("def centre(scores):\n    scores -= scores.mean()\n")
    monkeypatch.syspath_prepend(library.parent)
    tidy_scores = importlib.import_module("tidy_scores")

    def program():
        y = leaf().softmax(1)  # <- saves
        tidy_scores.centre(y)  # <- overwrites
        y.sum().backward()

    report = str(check(program, "forward-overwrite", cure="Give that call a clone"))
    assert f"{library}:2" in report
    assert "scores -= scores.mean()" in report


@pytest.mark.parametrize("registered", [True, False])
def test_key_cache(registered):
    def program():
        class Decoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.key = nn.Linear(4, 4)
                self.cache = nn.Buffer(torch.zeros(3, 4)) if registered else torch.zeros(3, 4)

            def forward(self, x, step):
                self.cache[step] = self.key(x)  # <- overwrites
                return (self.cache[: step + 1] * self.key(x)).sum()  # <- saves

        decoder = Decoder()
        sum(decoder(torch.randn(4), step) for step in range(3)).backward()

    check(program, "buffer-update", tensor="`decoder.cache`", cure="`self.cache = self.cache.clone()`")


def test_activation_kept_on_a_module_is_no_buffer():
    def program():
        class Attend(nn.Module):
            def forward(self, x):
                self.weights = x.softmax(1)  # <- saves
                self.weights[:, 0] = 0  # <- overwrites
                return self.weights.sum()

        attend = Attend()
        attend(leaf()).backward()

    check(program, "forward-overwrite")


def test_running_statistics_loaded_before_backward():
    def program():
        norm = nn.BatchNorm1d(4).eval()
        y = norm(leaf())  # <- saves
        norm.load_state_dict({"running_var": torch.rand(4)}, strict=False)  # <- overwrites
        y.sum().backward()

    check(program, "buffer-update", tensor="buffer `norm.running_var`")


def test_gradient_that_a_later_backward_adds_to_is_named():
    def program():
        net = nn.Linear(4, 3)
        net(leaf()).sum().backward()
        y = leaf() * net.weight.grad  # <- saves
        net(leaf()).sum().backward()
        y.sum().backward()

    assert "cannot tell" in str(check(program, "forward-overwrite", tensor="`net.weight.grad`"))


def test_write_that_a_kernel_announces():
    def program():
        y = leaf().tanh()  # <- saves
        torch.autograd.graph.increment_version(y)  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite")


def test_what_happened_before_explain_is_admitted():
    y = leaf().tanh()
    y += 1
    findings, error = run(lambda: y.sum().backward())
    assert (findings[0].saved_at, findings[0].overwritten_at) == (None, None)
    assert str(error).count("cannot tell") == 2


@pytest.mark.parametrize("inplace", [True, "residual"])
def test_fused_op_as_overwriter(inplace):
    def program():
        y, other = leaf().exp(), leaf() * 1  # <- saves
        x, skip = (y, other) if inplace is True else (other, y)
        fr.act_residual(x, skip, "tanh", inplace=inplace).sum().backward()  # <- overwrites

    check(program, "forward-overwrite", cure="`inplace=False`")


def test_fused_op_as_saver():
    def program():
        x, skip = leaf() * 1, leaf() * 1
        y = fr.FusedTanhResidual(strategy="recompute")(x, skip)  # <- saves
        skip += 1
        y += 1
        x += 1  # <- overwrites
        y.sum().backward()

    check(program, "forward-overwrite", tensor="`x`", cure='`strategy="save"`')


def test_fused_norm_block_as_saver():
    def program():
        norm = nn.BatchNorm2d(4)
        y = fr.norm_act_residual(leaf(2, 4, 3, 3), None, norm, "relu")  # <- saves
        nn.init.ones_(norm.weight)  # <- overwrites
        y.sum().backward()

    check(program, "stale-graph", tensor="parameter `norm.weight`")
