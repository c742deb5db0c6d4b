"""Trains a deep residual MLP to imitate a random teacher network, to show what the compact strategy costs in loss."""

import torch
from bench_models import Supervised, residual_mlp
from fused_residual.bench import memory
from fused_residual.bench.cases import Variant
from fused_residual.bench.results import Training
from torch import Tensor, nn

DEPTH, WIDTH, INPUTS, OUTPUTS, BATCH = 24, 64, 16, 4, 512


def train(join: Variant, seed: int, steps: int, device: torch.device) -> Training:
    torch.manual_seed(seed)
    teacher = nn.Sequential(nn.Linear(INPUTS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, OUTPUTS)).to(device)
    student = Supervised(residual_mlp(join.build, DEPTH, WIDTH, INPUTS, OUTPUTS)).to(device)
    optimizer = torch.optim.Adam(student.parameters(), lr=2e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @torch.no_grad()
    def batch(size: int) -> tuple[Tensor, Tensor]:
        data = torch.randn(size, INPUTS, device=device)
        return data, teacher(3 * data)

    def step() -> None:
        student(*batch(BATCH)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    held_out = batch(8 * BATCH)
    first_loss = student(*held_out).item()
    for _ in range(steps - 1):
        step()
    peak = memory.watch(lambda _mark: step(), device).peak
    return Training(join.name, seed, steps, first_loss, student(*held_out).item(), peak)
