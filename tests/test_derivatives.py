import fused_residual as fr
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from operations import (
    MODES,
    OPERATIONS,
    STOCK,
    Operation,
    assert_agree,
    every_operation,
    every_stateless_operation,
    inputs,
)
from torch import func
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

ALL_MODES = list(dict.fromkeys([*OPERATIONS, *(Operation(name, *mode) for name in STOCK for mode in MODES)]))


@pytest.mark.parametrize("operation", ALL_MODES, ids=str)
def test_gradcheck_and_gradgradcheck(device, operation):
    ours, _ = operation.pair(device)
    arguments = inputs(device, shape=(2, 3, 2))
    stateless = operation.norm != "train"
    assert gradcheck(ours, arguments, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, arguments, check_fwd_over_rev=stateless, check_batched_grad=True)


@pytest.mark.parametrize("operation", [o for o in OPERATIONS if o.norm in (None, "eval")], ids=str)
def test_derivatives_up_to_the_fifth(device, operation):
    x, residual = inputs(device)

    def tower(function):
        derivatives = [function(x * 0.5, residual).sin()]
        for order in range(5):
            derivatives += grad((derivatives[-1] * x.cos()).sum(), x, create_graph=order < 4)
        return derivatives

    assert_close(*map(tower, operation.pair(device)))


@every_operation
def test_a_gradient_penalty_trains_everything(device, operation):
    def penalised(function):
        x, residual = inputs_
        (slope,) = grad(function(x, residual).square().sum(), x, create_graph=True)
        return grad(slope.square().sum(), [x, residual, *function.parameters()])

    inputs_ = inputs(device)
    assert_close(*map(penalised, operation.pair(device)))


@pytest.mark.parametrize(("inplace", "strategy"), MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_physics_informed_step(device, inplace, strategy, dtype):
    layers = torch.nn.ModuleList(torch.nn.Linear(7, 7) for _ in range(3)).to(device, dtype)
    points = torch.randn(2, 33, 7, device=device, dtype=dtype, requires_grad=True)

    def step(function):
        hidden = points
        for layer in layers:
            hidden = function(layer(hidden), hidden)
        (first,) = grad(hidden.sum(), points, create_graph=True)
        (second,) = grad(first[..., 0].sum(), points, create_graph=True)
        return grad((second + first * hidden).square().mean(), layers.parameters())

    assert_close(*map(step, Operation("tanh", inplace, strategy).pair(device, dtype)))


def test_the_second_derivative_of_relu_is_zero_not_missing(device):
    x, _ = inputs(device)
    (first,) = grad(fr.act_residual(x, None, "relu").sum(), x, create_graph=True)
    assert not grad(first.sum(), x)[0].any()


@every_operation
def test_retain_graph(device, operation):
    arguments = inputs(device)
    out, expected = (function(*arguments).sum() for function in operation.pair(device))
    wanted = grad(expected, arguments)
    assert_close(grad(out, arguments, retain_graph=True), wanted)
    assert_close(grad(out, arguments), wanted)
    with pytest.raises(RuntimeError, match="second time"):
        grad(out, arguments)


@every_operation
def test_tensor_and_node_hooks(device, operation):
    def hooked(function):
        def run(x, residual):
            out = function(x, residual)
            out.register_hook(lambda gradient: gradient * 3)
            out.grad_fn.register_prehook(lambda gradients: (gradients[0] + 1,))
            return out

        return run

    assert_agree(*map(hooked, operation.pair(device)), *inputs(device))


@every_operation
def test_the_incoming_gradient_is_left_alone(device, operation):
    arguments = inputs(device)
    out = operation.pair(device)[0](*arguments)
    incoming = torch.randn_like(out)
    before = incoming.clone()
    out.backward(incoming)
    assert torch.equal(incoming, before)


@every_operation
@pytest.mark.parametrize("frozen", [0, 1])
def test_one_input_needs_no_gradient(device, operation, frozen):
    arguments = inputs(device)
    arguments[frozen].requires_grad_(False)
    assert_agree(*operation.pair(device), *arguments)


@every_operation
def test_forward_mode(device, operation):
    primals, tangents = inputs(device), inputs(device)
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, primals, tangents))
        assert_close(*(tuple(forward_ad.unpack_dual(function(*duals))) for function in operation.pair(device)))


@every_operation
def test_batched_gradients(device, operation):
    arguments = inputs(device)
    batch = torch.randn(6, *arguments[0].shape, device=device, dtype=torch.float64)
    assert_close(*(grad(f(*arguments), arguments, batch, is_grads_batched=True) for f in operation.pair(device)))


TRANSFORMS = {
    "grad": lambda f, x, r: func.grad(lambda x, r: f(x, r).square().sum(), (0, 1))(x, r),
    "vmap": lambda f, x, r: func.vmap(f)(torch.stack([x, r]), torch.stack([r, x])),
    "vmap_of_grad": lambda f, x, r: func.vmap(func.grad(lambda x: f(x, x.cos()).square().sum()))(torch.stack([x, r])),
    "jacrev": lambda f, x, r: func.jacrev(f, (0, 1))(x, r),
    "jvp": lambda f, x, r: func.jvp(f, (x, r), (r, x)),
    "hessian": lambda f, x, r: func.hessian(lambda x: f(x, x.cos()).square().sum())(x),
    "functionalize": lambda f, x, r: func.functionalize(f)(x, r),
    "captured": lambda f, x, r: func.grad(lambda scale: (f(x, r) * scale).sum())(x.detach()),
}


@every_stateless_operation
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("through_dispatcher", [False, True])
def test_torch_func(device, operation, transform, through_dispatcher):
    arguments = inputs(device)
    ours, stock = operation.pair(device)
    expected = TRANSFORMS[transform](stock, *arguments)
    # A device context is a torch function mode, under which calls go through torch.ops.
    with torch.device(device) if through_dispatcher else torch.enable_grad():
        assert_close(TRANSFORMS[transform](ours, *arguments), expected)
