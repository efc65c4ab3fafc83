"""The `doctor` verb: whether this machine, or this set of ranks, can train."""

import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import torch

from bundlerec.data.opening import cache_folder
from bundlerec.errors import UserError
from bundlerec.parallel.devices import check_fbgemm, choose_device
from bundlerec.parallel.extras import require
from bundlerec.parallel.network import LOOPBACK
from bundlerec.parallel.world import World, join_world, launched

CORE_PACKAGES = ("bundlerec", "torch", "numpy", "hydra-core", "webdataset", "tensorboard")
DISTRIBUTED_MODULES = ("fbgemm_gpu", "torchrec", "deepspeed")
COLLECTIVE_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "absent", "failed"]
    detail: str


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed as a package"


def _library(module: str) -> Finding:
    try:
        require(module)
    except UserError as error:
        # One process does without these, so their absence alone is no failure.
        optional = isinstance(error.__cause__, ModuleNotFoundError) and not launched()
        return Finding(module, "absent" if optional else "failed", str(error))
    return Finding(module, "ok", _version(module))


def _device(world: World) -> Finding:
    try:
        choose_device("auto", training=True)
        check_fbgemm(world.device, getattr(sys.modules.get("fbgemm_gpu"), "__variant__", ""))
    except UserError as error:
        return Finding("device", "failed", str(error))
    if world.device.type == "cpu":
        return Finding("device", "ok", f"cpu, {torch.get_num_threads()} threads; torch sees no GPU")
    gpu = torch.cuda.get_device_properties(world.device)
    return Finding("device", "ok", f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}")


def _cache() -> Finding:
    folder = cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if existing.is_dir() and os.access(existing, os.W_OK):
        return Finding("cache", "ok", str(folder))
    return Finding("cache", "failed", f"cannot write in {folder}: set BUNDLEREC_CACHE")


def _collective(world: World) -> Finding:
    total = world.sum(torch.tensor([world.rank + 1.0], device=world.device)).item()
    right = total == world.size * (world.size + 1) / 2
    return Finding(
        "collective",
        "ok" if right else "failed",
        f"all-reduce over {world.size} ranks; gloo is on {os.environ.get('GLOO_SOCKET_IFNAME')}",
    )


def _local_collective() -> Finding:
    """With no launcher, two ranks on loopback stand in for a job."""
    with tempfile.TemporaryDirectory() as folder:
        program = (
            "import sys, torch, torch.distributed as d;"
            "store = d.FileStore(sys.argv[1], 2);"
            "d.init_process_group('gloo', store=store, rank=int(sys.argv[2]), world_size=2);"
            "x = torch.ones(1); d.all_reduce(x); d.destroy_process_group(); sys.exit(x.item() != 2)"
        )
        environment = {"GLOO_SOCKET_IFNAME": LOOPBACK, **os.environ}
        command = [sys.executable, "-c", program, f"{folder}/store"]
        ranks = [
            subprocess.Popen([*command, rank], env=environment, stdout=subprocess.DEVNULL) for rank in "01"
        ]
        try:
            right = all(rank.wait(COLLECTIVE_TIMEOUT_SECONDS) == 0 for rank in ranks)
        except subprocess.TimeoutExpired:
            right = False
        for rank in ranks:
            rank.kill()
            rank.wait()
    return Finding("collective", "ok" if right else "failed", "all-reduce over 2 ranks on loopback")


def doctor() -> list[Finding]:
    """Under torchrun, the findings of rank 0 and the failures of every other rank."""
    with join_world("auto") as world:
        findings = [
            Finding("python", "ok", platform.python_version()),
            *(Finding(package, "ok", _version(package)) for package in CORE_PACKAGES),
            *map(_library, DISTRIBUTED_MODULES),
            _device(world),
            _cache(),
            _collective(world) if launched() else _local_collective(),
        ]
        first, *others = world.gather(findings)
    return first + [
        Finding(f"{finding.check} on rank {rank}", finding.status, finding.detail)
        for rank, theirs in enumerate(others, 1)
        for finding in theirs
        if finding.status == "failed" and finding not in first
    ]
