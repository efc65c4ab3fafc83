"""A run's `model/` folder: all that serving needs, in formats that hold no code."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from bundlerec.data.shop import Relations, Shop
from bundlerec.errors import UserError
from bundlerec.models import model_class, model_config
from bundlerec.models.base import ModelConfig
from bundlerec.models.scoring import Scorer
from bundlerec.storage import MANIFEST, ROWS, drafted, read_manifest, save_tensors, write_manifest

MODEL_FOLDER = "model"
WEIGHTS_FILE = "weights.safetensors"
ROWS_SUFFIX = ".rows.safetensors"


def scorer_of(
    config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor], device: torch.device
) -> Scorer:
    """Users' vectors stay where they are, to be read as needed. So does a catalogue too large for a GPU."""
    others = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] != "users"}
    needed = sum(tensor.nbytes for tensor in others.values() if tensor.is_cpu)
    if device.type == "cuda" and needed > torch.cuda.mem_get_info(device)[0] / 2:
        device = torch.device("cpu")
    placed = {name: tensor.to(device) for name, tensor in others.items()}
    return model_class(config.name).scorer(config, relations, {**tensors, **placed})


def save_model(
    folder: Path, config: ModelConfig, tensors: Mapping[str, Tensor], shop: Shop, files: Mapping[Tensor, Path]
) -> None:
    """A tensor that is in one of `files` already is moved, not read."""
    with drafted(folder) as draft:
        draft.mkdir()
        save_tensors(draft / WEIGHTS_FILE, {name: t for name, t in tensors.items() if t not in files})
        for name, tensor in tensors.items():
            if tensor in files:
                files[tensor].rename(draft / f"{name}{ROWS_SUFFIX}")
        shop.save(draft)
        write_manifest(draft, "model", {"config": config.model_dump(), "fingerprint": shop.fingerprint()})
        if folder.exists():  # from a job that was killed just before it finished
            shutil.rmtree(folder)


def load_model(run: Path, device: torch.device) -> tuple[ModelConfig, Scorer, Shop]:
    """`run` is a run folder, or its `model/` folder wherever that was copied."""
    folder = run if (run / MANIFEST).exists() else run / MODEL_FOLDER
    if not folder.is_dir():
        cause = (
            "holds no model; if its training was cut short, repeat that command"
            if run.exists()
            else "does not exist"
        )
        raise UserError(f"run={run} {cause}")
    manifest = read_manifest(folder, "model")
    config, shop, tensors = (
        model_config(manifest["config"]),
        Shop.load(folder),
        load_file(folder / WEIGHTS_FILE),
    )
    for name in manifest["files"]:
        if name.endswith(ROWS_SUFFIX):
            tensors[name.removesuffix(ROWS_SUFFIX)] = load_file(folder / name)[ROWS]
    return config, scorer_of(config, shop.relations, tensors, device), shop
