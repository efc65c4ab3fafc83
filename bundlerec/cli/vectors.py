"""Write the users' or the bundles' vectors, for a vector index.

usage: bundlerec vectors run=RUN kind=users|bundles out=FILE [device=auto]

  run=  a model whose score is an inner product: pooled with model.overlap=false, bgcn, or a baseline
  out=  a .parquet or .jsonl file

example:
  bundlerec vectors run=runs/b kind=bundles out=bundles.parquet
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require


def run(arguments: Arguments) -> None:
    settings = arguments.only(run=TEXT, kind=TEXT, out=TEXT, device=TEXT)
    require(settings, "run", "kind", "out")
    bundlerec.vectors(**settings)
