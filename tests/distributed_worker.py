"""Run by test_distributed.py under torchrun: every rank compares itself with one process on the whole batch."""

import os

import fused_residual as fr
import torch
import torch.distributed as dist
from operations import OPERATIONS, REPRESENTATIVES, inputs
from test_training import network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model, batches):
    """Each batch on its own, as a rank's BatchNorm sees it."""
    torch.stack([model(batch).square().mean() for batch in batches]).mean().backward()
    return [whole(parameter.grad) for parameter in model.parameters()]


def networks(operation):
    for joins in zip(*(operation.pair("cpu") for _ in range(2)), strict=True):
        torch.manual_seed(1)
        yield network(joins).double()


def shard(model, mesh):
    for module in (*model[:-1], model):
        fully_shard(module, mesh=mesh)
    return model


def check_data_parallel(wrap):
    for operation in REPRESENTATIVES:
        ours, stock = networks(operation)
        batches = torch.randn(dist.get_world_size(), 4, 3, 16, dtype=torch.float64)
        assert_close(gradients(wrap(ours), [batches[dist.get_rank()]]), gradients(stock, batches))


def check_patching_after_sharding(mesh):
    for has_run in (False, True):
        ours, stock = networks(REPRESENTATIVES[0])
        batch = torch.randn(4, 3, 16, dtype=torch.float64)
        shard(ours, mesh)
        if has_run:
            ours(batch)
        assert_close(gradients(fr.make_inplace_safe(ours, batch), [batch]), gradients(stock, [batch]))


def check_dtensor(mesh):
    for operation in OPERATIONS:
        if operation.norm:
            continue
        ours, stock = operation.pair("cpu")
        plain = inputs("cpu")
        sharded = [distribute_tensor(tensor.detach(), mesh, [Shard(0)]).requires_grad_() for tensor in plain]
        out, expected = ours(*sharded), stock(*plain)
        assert out.placements == (Shard(0),)
        actual = torch.autograd.grad(out.square().sum(), sharded)
        assert_close(
            [whole(t) for t in (out, *actual)], [expected, *torch.autograd.grad(expected.square().sum(), plain)]
        )
        with torch.inference_mode():
            assert_close(whole(ours(*sharded)), expected)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    device_mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    check_data_parallel(torch.nn.parallel.DistributedDataParallel)
    check_data_parallel(lambda model: shard(model, device_mesh))
    check_patching_after_sharding(device_mesh)
    check_dtensor(device_mesh)
    print("agreed", flush=True)
    dist.barrier()
    # The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts the process.
    os._exit(0)
