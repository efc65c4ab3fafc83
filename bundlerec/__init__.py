"""Bundle recommendation: rank sets of items for a user, on one process or on a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bundlerec.errors import UserError

if TYPE_CHECKING:
    from bundlerec.demonstration import demo
    from bundlerec.diagnosis import doctor
    from bundlerec.serving.recommender import evaluate, load, recommend
    from bundlerec.training.job import train

__all__ = ["UserError", "demo", "doctor", "evaluate", "load", "recommend", "train"]

# The verbs are imported on first use, so that `bundlerec --help` does not wait for torch.
_MODULE_OF = {
    "demo": "demonstration",
    "doctor": "diagnosis",
    "evaluate": "serving.recommender",
    "load": "serving.recommender",
    "recommend": "serving.recommender",
    "train": "training.job",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'bundlerec' has no attribute {name!r}")
    return getattr(import_module(f"bundlerec.{_MODULE_OF[name]}"), name)
