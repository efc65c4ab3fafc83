"""Choosing this rank's device, and refusing GPUs that the installed libraries cannot use."""

import os
import shutil
import subprocess

import torch

from bundlerec.errors import UserError
from bundlerec.requests import Device

# The major compute capabilities that FBGEMM's CUDA wheel has kernels for: sm_80, sm_90 and sm_100.
FBGEMM_GENERATIONS = (8, 9, 10)
ADVICE = "See the requirements in the cluster guide, or say device=cpu"


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _driver_version() -> str | None:
    """None if this process has been given no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        if not found.returncode and found.stdout.strip():
            return found.stdout.split()[0]
    return "unknown" if torch.cuda.device_count() else None  # which asks the driver, and not CUDA


def _has_kernels(major: int, minor: int) -> bool:
    """Compiled code runs on later GPUs of its generation, and PTX (`compute_`) on all later ones."""
    for kind, _, number in (name.partition("_") for name in torch.cuda.get_arch_list()):
        built = divmod(int(number.rstrip("af")), 10) if kind in ("sm", "compute") else (major, minor)
        if built <= (major, minor) and (kind != "sm" or built[0] == major):
            return True
    return False


def accelerator(required: bool) -> torch.device | None:
    """This rank's GPU. GPUs that torch cannot use are an error if one is `required`, and else none."""
    if not torch.cuda.is_available():
        if required and (driver := _driver_version()):
            build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
            raise UserError(
                f"this machine has a GPU (driver {driver}) that torch cannot use: torch {torch.__version__} "
                f"{build}, and CUDA 13 needs driver 580 or later. {ADVICE}"
            )
        return None
    if local_rank() >= (gpus := torch.cuda.device_count()):
        raise UserError(f"this node has {gpus} GPUs and more ranks: lower --nproc-per-node or set device=cpu")
    major, minor = torch.cuda.get_device_capability(local_rank())
    if not _has_kernels(major, minor):
        if required:
            raise UserError(
                f"torch {torch.__version__} has no kernels for this GPU (sm_{major}{minor}). {ADVICE}"
            )
        return None
    torch.cuda.set_device(local_rank())
    return torch.device("cuda", local_rank())


def choose_device(setting: Device, training: bool = False) -> torch.device:
    """Training on the CPU beside an idle GPU wastes a job, so for `training` that must be asked for."""
    device = None if setting == "cpu" else accelerator(training or setting == "cuda")
    if device is None and setting == "cuda":
        raise UserError("device=cuda, but torch sees no GPU here")
    return device or torch.device("cpu")


def check_fbgemm(device: torch.device, variant: str) -> None:
    """`variant` is FBGEMM's build. That for a CPU keeps the tables on the host, whatever the GPU."""
    if device.type == "cuda" and variant == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major not in FBGEMM_GENERATIONS:
            raise UserError(
                f"FBGEMM has kernels for sm_80, sm_90 and sm_100, and none for this GPU (sm_{major}{minor}). "
                "Say parallel.tables=replicated, or install FBGEMM's CPU build to keep the tables on the host"
            )
