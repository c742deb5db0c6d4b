"""Data-parallel training with an in-place block.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/data_parallel.py
"""

import os

import fused_residual as fr
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, by DDP, it would keep the group's threads running into the exit
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.join = fr.FusedTanhResidual(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.linear(x), x)


def train(device: torch.device) -> None:
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(Block(16), Block(16), nn.Linear(16, 1)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(101):
        rows = torch.randn(64, 16, device=device)
        loss = nn.functional.mse_loss(model(rows), rows[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
