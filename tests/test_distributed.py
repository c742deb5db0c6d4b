import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def torchrun(script):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    path = os.pathsep.join([str(ROOT / "examples"), *sys.path])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, ROOT / script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ddp_fsdp2_and_dtensor_agree_with_one_process():
    assert torchrun("tests/distributed_worker.py").count("agreed") == 2


def test_the_torchrun_example_learns():
    first, *_, last = (
        float(line.split()[-1]) for line in torchrun("examples/data_parallel.py").splitlines() if "loss" in line
    )
    assert last < first / 4
