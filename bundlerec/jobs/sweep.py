"""Many runs from one command, through Hydra's multirun and any of its sweepers."""

import hashlib
import importlib.util
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from bundlerec.errors import DivergedError, UserError
from bundlerec.jobs.train import train
from bundlerec.parallel.world import join_world
from bundlerec.requests import Device
from bundlerec.training.composing import (
    as_override,
    check_overrides,
    compose_config,
    parse_override,
    running_hydra,
    without_config_dir,
)

log = logging.getLogger(__name__)

MAX_NAME = 150
# Hydra's own files and logging stay out of the way: each job makes an ordinary run folder.
QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
# One job at a time, and seeded, so that the same command finds its finished runs again.
OPTUNA = ["hydra.sweeper.direction=maximize", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=0"]


def _folder_name(overrides: Sequence[str]) -> str:
    name = ",".join(sorted(overrides)) or "run"
    safe = re.sub(r"[^\w.,=@+-]", "_", name)[:MAX_NAME]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def sweep(*overrides: str, data: str | os.PathLike[str], out: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Train every combination of some settings. A sweeper sees only validation.

    Args:
        overrides: As for `train`, with several values for some, such as `"seed=0,1,2"`.
        data: As for `train`.
        out: Gets a folder for each run.

    Returns:
        Each run's folder and validation metrics, best first.
    """
    defaults, (words, config_dir) = QUIET, without_config_dir(overrides)
    own = [as_override("config_dir", folder) for folder in config_dir]
    if "hydra/sweeper=optuna" in overrides:
        if importlib.util.find_spec("optuna") is None:
            raise UserError(
                'the Optuna sweeper is an extra; in a checkout of bundlerec: pip install ".[sweep]"'
            )
        defaults = QUIET + OPTUNA
    parsed = [
        parse_override(text) for text in words if not text.lstrip("+~").startswith(("hydra.", "hydra/"))
    ]
    check_overrides(parsed, config_dir)
    swept = {override.key_or_group for override in parsed if override.is_sweep_override()}
    results: dict[Path, dict[str, Any]] = {}

    def job(_: Any) -> float:
        settings = [*own, *HydraConfig.get().overrides.task]
        run = Path(out).expanduser() / _folder_name([s for s in settings if s.partition("=")[0] in swept])
        log.info("sweep: %s", run)
        try:
            metrics = train(*settings, data=data, out=run)
        except DivergedError as error:
            log.warning("%s: %s", run, error)
            return 0.0
        if metrics["objection"]:
            raise UserError(metrics["objection"])
        valid = metrics["valid"]
        results[run] = {
            "run": str(run),
            "score": sum(valid[m] for m in compose_config(settings).monitor),
            "valid": valid,
            "leak": metrics["leak"],
        }
        return results[run]["score"]

    device: Device = "cpu" if "device=cpu" in overrides else "auto"
    with join_world(device), tempfile.TemporaryDirectory() as scratch, running_hydra(config_dir) as hydra:
        words = [*defaults, f"hydra.sweep.dir='{scratch}'", *words]
        hydra.multirun("train", job, words, with_log_configuration=False)
    return sorted(results.values(), key=lambda result: -result["score"])
