"""Cases that time a whole training step."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import bench_models as models
import fused_residual as fr
from fused_residual.bench import variants as ways
from fused_residual.bench.cases import Case, Forward, Operand, Variant
from fused_residual.bench.operations import KINK_TOLERANCE
from torch import nn

MLP_WIDTH = 128


def _step(
    section: str, name: str, operation: str, shapes: list[tuple[int, ...]], variants: list[Variant], depth: int = 1
) -> Case:
    operands = tuple(map(Operand, shapes))
    tolerance = KINK_TOLERANCE if operation == "pypi_unet" else 1e-4
    return Case(section, name, operation, operands, variants, "step", depth=depth, tolerance=tolerance)


def _built_with(joins: list[Variant], model: Callable[[models.MakeJoin], Forward]) -> list[Variant]:
    """Each way to compute the operation becomes a way to compute the model."""
    return [dataclasses.replace(join, build=functools.partial(model, join.build)) for join in joins]


def _tanh_variants(network: Callable[..., nn.Module], everything: bool) -> list[Variant]:
    def model(make_join: models.MakeJoin, checkpointed: bool = False) -> Forward:
        return models.Supervised(network(make_join, checkpointed=checkpointed))

    eager = ways.eager("tanh")
    clone, allow_mutation, _ = ways.workarounds("tanh")
    stock = [ways.naive_inplace("tanh"), clone, allow_mutation] if everything else []
    ours = [ways.fused("tanh"), ways.fused("tanh", "fused inplace"), ways.fused("tanh", strategy="compact")]
    plain, *others = _built_with([eager, *stock, *ours], model)
    if everything:
        others.append(ways.compiled(next(variant for variant in others if variant.name == "fused")))
    return [*ways.peers(plain), Variant("checkpoint", "stock", lambda: model(eager.build, True)), *others]


def _mlp_case(section: str, depth: int, scale: int) -> Case:
    network = functools.partial(models.residual_mlp, depth=depth, width=MLP_WIDTH, inputs=32, outputs=8)
    variants = _tanh_variants(network, everything=section == "models")
    return _step(section, f"mlp-{depth}_blocks", "mlp", [(1024 * scale, 32), (1024 * scale, 8)], variants, depth)


def _patched_variants(
    corrected: Callable[..., nn.Module], as_written: Callable[[], nn.Module], fullgraph: bool
) -> list[Variant]:
    eager = Variant("eager", "eager", lambda: models.Supervised(corrected()))
    patched = Variant("patched", "ours", lambda: models.Supervised(fr.make_inplace_safe(as_written())))
    return [
        eager,
        ways.compiled(eager, fullgraph),
        Variant("checkpoint", "stock", lambda: models.Supervised(corrected(checkpointed=True))),
        Variant("naive inplace", "stock", lambda: models.Supervised(as_written()), refusal=ways.OVERWRITE_REFUSAL),
        patched,
        ways.compiled(patched, fullgraph),
    ]


def _pinn_case(scale: int) -> Case:
    joins = [ways.eager("tanh"), ways.fused("tanh"), ways.fused("tanh", "fused inplace")]
    plain, *ours = _built_with(joins, models.Burgers)
    compiled = ways.compiled(plain, fullgraph=False, refusal="does not currently support double backward")
    return _step("models", "pinn", "pinn", [(4096 * scale, 2)], [plain, compiled, *ours])


def model_cases(gpu: bool) -> Iterator[Case]:
    scale = 16 if gpu else 1
    images = (4 * scale, 3, 128, 128)
    yield _step("models", "tanh_unet", "tanh_unet", [images, images], _tanh_variants(models.tanh_unet, True))
    yield _mlp_case("models", 24, scale)
    yield _pinn_case(scale)
    darknets = functools.partial(models.darknet, False), functools.partial(models.darknet, True)
    yield _step("models", "darknet", "darknet", [images, (4 * scale, 10)], _patched_variants(*darknets, True))
    # Its centre crop reads a tensor's values, which breaks torch.compile's graph.
    unets = _patched_variants(models.corrected_pypi_unet, models.pypi_unet, fullgraph=False)
    yield _step("models", "pypi_unet", "pypi_unet", [(2 * scale, 1, 128, 128), (2 * scale, 2, 128, 128)], unets)


def depth_cases(gpu: bool) -> Iterator[Case]:
    for depth in (4, 8, 16, 32, 64):
        yield _mlp_case("depth", depth, 16 if gpu else 1)
