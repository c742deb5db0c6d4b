import copy

import pytest
import torch
from hourglass import Hourglass
from operations import Stock, representatives
from torch import nn
from torch.testing import assert_close


def losses(model, batches, steps, autocast=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    curve = []
    for step in range(steps):
        x, target = batches[step % len(batches)]
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = nn.functional.mse_loss(model(x).float(), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve)


def test_the_hourglass_has_the_gradients_of_its_out_of_place_twin(device):
    ours = Hourglass().to(device, torch.float64)
    twin = copy.deepcopy(ours)
    twin.join = Stock(nn.Tanh(), nn.Identity())
    pictures = torch.rand(2, 1, 8, 8, device=device)
    batches = [(pictures.double(), pictures)]
    assert_close(losses(ours, batches, 20), losses(twin, batches, 20))
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in twin.parameters()])


class Block(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.linear, self.join = nn.Linear(16, 16), join

    def forward(self, x):
        return self.join(self.linear(x), x)


def network(joins):
    return nn.Sequential(*map(Block, joins), nn.Linear(16, 1))


@representatives
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-3), (True, 0.05)], ids=["float32", "bfloat16"])
def test_the_loss_curve_follows_stock(device, operation, autocast, tolerance):
    batches = [(x, x[..., :1].sin() + x[..., 1:2].abs()) for x in torch.randn(20, 32, 3, 16, device=device)]
    curves = []
    for joins in zip(*(operation.pair(device, torch.float32) for _ in range(3)), strict=True):
        torch.manual_seed(1)
        curves.append(losses(network(joins).to(device), batches, 300, autocast).view(-1, len(batches)).mean(1))
    assert_close(*curves, rtol=tolerance, atol=0)
    assert curves[0][-1] < curves[0][0] / 2
