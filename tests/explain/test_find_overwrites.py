"""The search that the patcher runs after a forward pass, with no backward."""

import dataclasses

import fused_residual as fr
import torch
from explain_support import marked
from fused_residual._explain import explain, find_overwrites
from torch import nn


def test_find_overwrites_reports_each_block_and_runs_no_backward():
    @dataclasses.dataclass
    class Output:
        parts: dict

    class Block(nn.Linear):
        def forward(self, x):
            y = super().forward(x).relu_()  # <- saves
            y += x  # <- overwrites
            return y

    net = nn.Sequential(Block(4, 4), Block(4, 4))
    for shape in [(3, 4), (2, 3, 4)]:  # the second makes Linear return a view
        findings = find_overwrites(lambda shape=shape: [Output({"y": net(torch.randn(shape))}), None])
        assert [(f.saved_at, f.overwritten_at) for f in findings] == 2 * [
            (marked(Block, "saves"), marked(Block, "overwrites"))
        ]
        assert "`net.0`" in str(findings[1])
    assert all(parameter.grad is None for parameter in net.parameters())


def test_find_overwrites_leaves_a_sound_graph_usable():
    x, outputs = torch.randn(3, 4, requires_grad=True), []

    def forward():
        y = fr.act_residual(x * 1, x, "tanh", inplace=True)
        y[0].mul_(2)
        y += 1
        outputs.append(y)
        return y

    with explain() as report:
        assert find_overwrites(forward) == report.findings == []
    expected = 2 - x.detach().tanh() ** 2
    expected[0] *= 2
    torch.testing.assert_close(torch.autograd.grad(outputs[0].sum(), x)[0], expected)
