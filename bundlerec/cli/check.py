"""usage: bundlerec check run=RUN [against=RUN0] [max_drop=0.2]

Exits with status 1 if a baseline or chance beats the model on validation, if the model is damaged, or if the
data leaks or cannot judge a model.

example:
  bundlerec check run=runs/shop && bundlerec refit run=runs/shop out=runs/live
"""

import bundlerec
from bundlerec.cli.arguments import Arguments
from bundlerec.cli.printing import say
from bundlerec.requests import CheckRequest

REQUESTS = [CheckRequest]


def run(arguments: Arguments) -> int:
    settings = arguments.request(*REQUESTS)
    reasons = bundlerec.check(**settings)
    say(
        "\n".join(f"FAILED: {reason}" for reason in reasons)
        or "passed: no baseline beats the model on validation"
    )
    return int(bool(reasons))
