"""A U-Net whose `far = tanh(far); far += near` fails in stock PyTorch, trained in place."""

import fused_residual as fr
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Hourglass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh())
        self.shrink = nn.Sequential(nn.Conv2d(3, 5, 2, 2), nn.BatchNorm2d(5), nn.Tanh())
        self.grow = nn.Sequential(nn.ConvTranspose2d(5, 3, 2, 2), nn.BatchNorm2d(3))
        self.join = fr.FusedTanhResidual(inplace=True)
        self.leave = nn.Conv2d(3, 1, 1)

    def forward(self, picture: Tensor) -> Tensor:
        near = self.enter(picture)
        far = self.grow(self.shrink(near))
        far = self.join(far, near)  # was: far = torch.tanh(far); far += near
        return self.leave(far)


def main() -> None:
    torch.manual_seed(0)
    net, pictures = Hourglass(), torch.rand(8, 1, 16, 16)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for step in range(101):
        loss = F.mse_loss(net(pictures), pictures)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
