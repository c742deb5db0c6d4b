"""PyTorch's own sample inputs for tanh and add."""

import fused_residual as fr
import pytest
import torch
from operations import assert_agree, every_dtype


def samples(name, device, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (info for info in op_db if info.name == name and not info.variant_test_name)
    offered = info.reference_inputs(device, dtype)
    found = [sample for sample in offered if isinstance(sample.input, torch.Tensor) and not sample.kwargs]
    assert len(found) > 10
    return found


def check(x, residual):
    x = x.detach().requires_grad_()

    def stock(*operands):
        return operands[0].tanh() + (operands[1] if len(operands) > 1 else residual)

    def ours(*operands):
        return fr.tanh_residual(operands[0], operands[1] if len(operands) > 1 else residual)

    operands = [x, residual.requires_grad_()] if isinstance(residual, torch.Tensor) else [x]
    # A broadcast operand's gradient is a sum, whose rounding errors add up.
    terms = stock(*operands).numel() / max(1, min(operand.numel() for operand in operands))
    step = 4 * torch.finfo(x.dtype).eps
    assert_agree(ours, stock, *operands, rtol=step, atol=step * max(1, terms), equal_nan=True)
    assert ours(*operands).stride() == stock(*operands).stride()


@every_dtype
def test_tanh_samples(device, dtype):
    for sample in samples("tanh", device, dtype):
        check(sample.input, torch.randn_like(sample.input))


@every_dtype
def test_add_samples(device, dtype):
    for sample in samples("add", device, dtype):
        check(sample.input, *sample.args)
