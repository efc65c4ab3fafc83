"""Say whether a finished run is fit to serve, for a script to act on.

usage: bundlerec check run=RUN

Exits with status 1 if a rule beats the model on validation, or if the data leaks or cannot judge a model.

example:
  bundlerec check run=runs/shop && bundlerec refit run=runs/shop out=runs/live
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require
from bundlerec.cli.printing import say


def run(arguments: Arguments) -> int:
    settings = arguments.only(run=TEXT)
    require(settings, "run")
    reasons = bundlerec.check(**settings)
    say(
        "\n".join(f"FAILED: {reason}" for reason in reasons)
        or "passed: no rule beats the model on validation"
    )
    return int(bool(reasons))
