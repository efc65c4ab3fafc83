"""Say whether a finished run is fit to serve, for a script to act on.

usage: bundlerec check run=RUN [against=RUN0] [max_drop=0.2]

  against=  the last good run: fail if this one's data has lost more than max_drop of it, or ends earlier

Exits with status 1 if a rule or chance beats the model on validation, if the model is damaged, or if the
data leaks or cannot judge a model.

example:
  bundlerec check run=runs/shop && bundlerec refit run=runs/shop out=runs/live
"""

import bundlerec
from bundlerec.cli.arguments import NUMBER, TEXT, Arguments, require
from bundlerec.cli.printing import say


def run(arguments: Arguments) -> int:
    settings = arguments.only(run=TEXT, against=TEXT, max_drop=NUMBER)
    require(settings, "run")
    reasons = bundlerec.check(**settings)
    say(
        "\n".join(f"FAILED: {reason}" for reason in reasons)
        or "passed: no rule beats the model on validation"
    )
    return int(bool(reasons))
