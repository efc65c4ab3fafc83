"""Bundle recommendation: rank sets of items for a user, on one process or on a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bundlerec.errors import Stopped, UserError

if TYPE_CHECKING:
    from bundlerec.data.generated_export import demo_export
    from bundlerec.demonstration import demo
    from bundlerec.diagnosis import doctor
    from bundlerec.evaluation.checking import check
    from bundlerec.evaluation.comparison import compare
    from bundlerec.evaluation.inspection import inspect
    from bundlerec.importing.job import import_data
    from bundlerec.serving.verbs import evaluate, explain, generate, load, recommend, similar, vectors
    from bundlerec.training.job import train
    from bundlerec.training.refit import refit
    from bundlerec.training.sweeps import sweep

__all__ = [
    "Stopped",
    "UserError",
    "check",
    "compare",
    "demo",
    "demo_export",
    "doctor",
    "evaluate",
    "explain",
    "generate",
    "import_data",
    "inspect",
    "load",
    "recommend",
    "refit",
    "similar",
    "sweep",
    "train",
    "vectors",
]

# The verbs are imported on first use, so that `bundlerec --help` does not wait for torch.
_MODULE_OF = {
    "check": "evaluation.checking",
    "compare": "evaluation.comparison",
    "demo": "demonstration",
    "demo_export": "data.generated_export",
    "doctor": "diagnosis",
    "evaluate": "serving.verbs",
    "explain": "serving.verbs",
    "generate": "serving.verbs",
    "import_data": "importing.job",
    "inspect": "evaluation.inspection",
    "load": "serving.verbs",
    "recommend": "serving.verbs",
    "refit": "training.refit",
    "similar": "serving.verbs",
    "sweep": "training.sweeps",
    "train": "training.job",
    "vectors": "serving.verbs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'bundlerec' has no attribute {name!r}")
    return getattr(import_module(f"bundlerec.{_MODULE_OF[name]}"), name)
