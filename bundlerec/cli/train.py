"""Train a model, stop early on validation, and test the best one once.

usage: bundlerec train data=DATA out=RUN [model=MODEL] [key=value ...]

  data=        a benchmark's name, a folder in the benchmark format, or a prepared folder
  out=         the run's folder; the same command on the same data resumes there
  model=       bgcn (default), popularity or overlap
  experiment=  a preset, such as bgcn_paper
  seed=0       epochs=200       model.lr=0.01       parallel.tables=auto   ...
  --settings   list every setting of the chosen model with its value, and stop

examples:
  bundlerec train model=bgcn data=youshu out=runs/a
  torchrun --nproc-per-node 2 -m bundlerec train model=bgcn data=youshu out=runs/b
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require
from bundlerec.cli.printing import print_metrics, print_table


def run(arguments: Arguments) -> None:
    list_settings = arguments.flag("--settings")
    paths, overrides = arguments.split(data=TEXT, out=TEXT)
    if list_settings or len(paths) < 2:
        from bundlerec.training.config import compose_config

        config = compose_config(overrides)  # `dta=x` is better called misspelt than data= missing
        if list_settings:
            print_table(["setting", "value", "meaning"], config.described())
            return
    require(paths, "data", "out")
    print_metrics(bundlerec.train(*overrides, **paths))
