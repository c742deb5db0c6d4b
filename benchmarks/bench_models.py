"""The networks whose whole training step is timed. Each takes its data and returns a loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from fused_residual.bench.cases import Forward
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

MakeJoin = Callable[[], Forward]
"""Makes one `activation(x) + residual`, in the way that is being measured."""


class Supervised(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(self.network(data), target)


class Checkpointed(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.body, x, use_reentrant=False)


def _group(*layers: nn.Module, checkpointed: bool) -> nn.Module:
    return Checkpointed(*layers) if checkpointed else nn.Sequential(*layers)


class Joined(nn.Module):
    """`join(body(x), x)`."""

    def __init__(self, body: nn.Module, join: Forward) -> None:
        super().__init__()
        self.body = body
        self.join = join

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.body(x), x)


def residual_mlp(
    make_join: MakeJoin, depth: int, width: int, inputs: int, outputs: int, checkpointed: bool = False
) -> nn.Module:
    """With `checkpointed`, only the input of every fourth block is kept."""
    blocks = [Joined(nn.Linear(width, width), make_join()) for _ in range(depth)]
    groups = [_group(*blocks[start : start + 4], checkpointed=checkpointed) for start in range(0, depth, 4)]
    return nn.Sequential(nn.Linear(inputs, width), *groups, nn.Linear(width, outputs))


def tanh_unet(make_join: MakeJoin, checkpointed: bool = False) -> nn.Module:
    """Three levels, each of which shrinks, goes deeper, grows again and adds its input to the tanh of that."""
    inner: nn.Module = nn.Identity()
    for channels in (64, 32, 16):
        shrink = _group(nn.Conv2d(channels, 2 * channels, 3, 2, 1), nn.Tanh(), checkpointed=checkpointed)
        level = Joined(nn.Sequential(shrink, inner, nn.ConvTranspose2d(2 * channels, channels, 2, 2)), make_join())
        inner = _group(level, checkpointed=checkpointed and channels == 16)
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), inner, nn.Conv2d(16, 3, 1))


class Burgers(nn.Module):
    """A physics-informed network: the loss is the residual of u_t + u u_x = u_xx / 100 at the points (x, t)."""

    def __init__(self, make_join: MakeJoin) -> None:
        super().__init__()
        self.solution = residual_mlp(make_join, depth=6, width=64, inputs=2, outputs=1)

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        return self.loss(self.solution(points).squeeze(1), points)

    @staticmethod
    def loss(u: Tensor, points: Tensor) -> Tensor:
        u_x, u_t = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - u_xx / 100).square().mean()


def darknet(inplace: bool, checkpointed: bool = False) -> nn.Module:
    """Three stages of bottleneck blocks made of convolution, BatchNorm and SiLU, with ten outputs."""

    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())

    layers = [unit(3, 16, 3)]
    for channels, blocks in ((32, 1), (64, 2), (128, 2)):
        layers.append(unit(channels // 2, channels, 3, stride=2))
        for _ in range(blocks):
            body = nn.Sequential(unit(channels, channels // 2, 1), unit(channels // 2, channels, 3))
            layers.append(Joined(body, Tensor.add_ if inplace else torch.add))
    groups = [_group(layer, checkpointed=checkpointed) for layer in layers]
    return nn.Sequential(*groups, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def pypi_unet() -> nn.Module:
    """The `unet` package's residual network, unedited. Its `+=` after a ReLU makes backward raise."""
    import unet

    return unet.UNet2D(num_encoding_blocks=3, out_channels_first_layer=16, normalization="batch", residual=True)


class Shortcut(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def corrected_pypi_unet(checkpointed: bool = False) -> nn.Module:
    """The same network, with the same parameters in the same order, adding out of place."""
    network = pypi_unet()
    for block in [module for module in network.modules() if hasattr(module, "conv_residual")]:
        both = Shortcut(nn.Sequential(block.conv1, block.conv2), block.conv_residual)
        block.conv1, block.conv2, block.residual = _group(both, checkpointed=checkpointed), nn.Identity(), False
        del block.conv_residual
    return network


class Chain(nn.Module):
    """`depth` operations in a row, each with a residual of its own, so that no gradients need summing."""

    def __init__(self, join: Forward, shape: tuple[int, ...], depth: int) -> None:
        super().__init__()
        self.join = join
        # Small residuals keep the chain out of saturation, where its gradient would sink into denormals.
        self.stored = nn.ParameterList(0.01 * torch.randn(shape) for _ in range(depth))
        self.residuals = tuple(self.stored)  # iterating a ParameterList costs as much as the operation

    def forward(self, x: Tensor) -> Tensor:
        join = self.join
        for residual in self.residuals:
            x = join(x, residual)
        return x
