"""A run's `model/` folder: all that serving needs, in formats that hold no code."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from bundlerec.data.shop import Shop
from bundlerec.errors import UserError
from bundlerec.models import model_class, model_config
from bundlerec.models.base import ModelConfig
from bundlerec.models.scoring import Scorer
from bundlerec.storage import MANIFEST, drafted, read_manifest, save_tensors, write_manifest

MODEL_FOLDER = "model"
WEIGHTS_FILE = "weights.safetensors"


def save_model(folder: Path, config: ModelConfig, tensors: Mapping[str, Tensor], shop: Shop) -> None:
    with drafted(folder) as draft:
        draft.mkdir()
        save_tensors(draft / WEIGHTS_FILE, tensors)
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
    config, shop = model_config(read_manifest(folder, "model")["config"]), Shop.load(folder)
    tensors = load_file(folder / WEIGHTS_FILE, device=str(device))
    return config, model_class(config.name).scorer(config, shop.relations, tensors), shop
