"""The verbs that ask a trained model for a table."""

import bundlerec
from bundlerec.cli.arguments import Arguments, require
from bundlerec.cli.printing import print_arrow
from bundlerec.requests import (
    CompleteRequest,
    ExplainRequest,
    GenerateRequest,
    LoadRequest,
    ProposeRequest,
    RecommendRequest,
    SimilarRequest,
    VectorsRequest,
)

# Each one's request, and an example.
TABLE_VERBS = {
    "recommend": (RecommendRequest, "run=runs/a users=[0,1] k=10 deny=@file.txt"),
    "generate": (GenerateRequest, "run=runs/c users=[0,1] size=5 count=2 new_only=true"),
    "complete": (CompleteRequest, "run=runs/shop items=[22423,22699] users=[12347] k=10"),
    "propose": (ProposeRequest, "run=runs/shop count=50 size=3 out=kits.csv"),
    "similar": (SimilarRequest, "run=runs/a bundles=[0,1] k=5"),
    "explain": (ExplainRequest, "run=runs/a user=0 k=5"),
    "vectors": (VectorsRequest, "run=runs/b kind=bundles out=bundles.parquet"),
}


class TableVerb:
    """It has what a verb's module has: `__doc__`, `REQUESTS` and `run`."""

    def __init__(self, name: str) -> None:
        self._name, self.REQUESTS = name, [LoadRequest, TABLE_VERBS[name][0]]
        self.__doc__ = (
            f"usage: bundlerec {name} run=RUN [key=value ...]\n\nexample:\n  bundlerec "
            f"{name} {TABLE_VERBS[name][1]}\n"
        )

    def run(self, arguments: Arguments) -> None:
        settings = arguments.request(*self.REQUESTS)
        if self._name == "vectors":
            require(settings, "out")
        print_arrow(getattr(bundlerec, self._name)(**settings))
