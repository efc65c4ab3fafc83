"""Bundle recommendation: rank sets of items for a user, on one process or on a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bundlerec.errors import Stopped, UserError

if TYPE_CHECKING:
    from bundlerec.demonstration import demo
    from bundlerec.diagnosis import doctor
    from bundlerec.evaluation.comparison import compare
    from bundlerec.evaluation.inspection import inspect
    from bundlerec.serving.recommender import evaluate, generate, load, recommend
    from bundlerec.training.job import train
    from bundlerec.training.sweeps import sweep

__all__ = [
    "Stopped",
    "UserError",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "generate",
    "inspect",
    "load",
    "recommend",
    "sweep",
    "train",
]

# The verbs are imported on first use, so that `bundlerec --help` does not wait for torch.
_MODULE_OF = {
    "compare": "evaluation.comparison",
    "demo": "demonstration",
    "doctor": "diagnosis",
    "evaluate": "serving.recommender",
    "generate": "serving.recommender",
    "inspect": "evaluation.inspection",
    "load": "serving.recommender",
    "recommend": "serving.recommender",
    "sweep": "training.sweeps",
    "train": "training.job",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'bundlerec' has no attribute {name!r}")
    return getattr(import_module(f"bundlerec.{_MODULE_OF[name]}"), name)
