"""Times a training step plain, under anomaly mode and under `explain`, in alternating rounds."""

import argparse
import contextlib
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from fused_residual import explain
from fused_residual.bench.timing import warm_up_allocator
from torch import nn

CONTEXTS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "plain": contextlib.nullcontext,
    "anomaly mode": torch.autograd.detect_anomaly,
    "explain": explain,
    "explain, deep": lambda: explain(deep=True),
}


def small_mlp() -> tuple[nn.Module, torch.Tensor]:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, torch.randn(32, 32)


def conv_net(width: int) -> tuple[nn.Module, torch.Tensor]:
    layers: list[nn.Module] = []
    for width_in, width_out in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        convolution = nn.Conv2d(width_in, width_out, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(width_out), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * 4 * 4, 10)), torch.randn(32, 3, 32, 32)


MODELS = {  # with the steps in a round
    "mlp": (small_mlp, 30),
    "conv16": (lambda: conv_net(16), 5),
    "conv32": (lambda: conv_net(32), 3),
}


def time_steps(model: nn.Module, batch: torch.Tensor, optimizer: torch.optim.Optimizer, steps: int) -> float:
    """The median seconds per step."""
    labels, seconds = torch.randint(10, (len(batch),)), []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    rounds = arguments.rounds
    warnings.filterwarnings("ignore", message="Anomaly Detection has been enabled")
    torch.set_num_threads(1)
    warm_up_allocator()
    print(f"torch {torch.__version__}, one thread; median over {rounds} rounds of the time relative to plain")
    for model_name in arguments.models:
        build, steps = MODELS[model_name]
        for optimizer_type in (torch.optim.SGD, torch.optim.Adam):
            model, batch = build()
            optimizer = optimizer_type(model.parameters(), 1e-4)
            time_steps(model, batch, optimizer, steps)
            times: dict[str, list[float]] = {name: [] for name in CONTEXTS}
            for _ in range(rounds):
                for name, context in CONTEXTS.items():
                    with context():
                        times[name].append(time_steps(model, batch, optimizer, steps))
            plain = times.pop("plain")
            ratios = (
                f"{name} {statistics.median(a / b for a, b in zip(own, plain, strict=True)):.2f}×"
                for name, own in times.items()
            )
            label = f"{model_name}, {optimizer_type.__name__}"
            print(f"{label}: plain {statistics.median(plain) * 1e3:.2f} ms", *ratios, sep=", ")


if __name__ == "__main__":
    main()
