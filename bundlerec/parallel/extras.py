"""Importing the libraries of the `distributed` extra, which one process never needs."""

import importlib
import sys
from contextlib import redirect_stdout
from types import ModuleType

from bundlerec.errors import UserError

INSTALL_HELP = """Install the `distributed` extra, from a checkout of bundlerec:
  on a GPU host:  pip install ".[distributed]"
  on a CPU host:  pip install ./launcher/fbgemm-cpu ".[distributed]"
If FBGEMM is there but does not load, first: pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu
Or train without these libraries: parallel.tables=local parallel.engine=plain"""


def require(name: str) -> ModuleType:
    try:
        # DeepSpeed binds its log to stdout on import, and stdout is for results.
        with redirect_stdout(sys.stderr):
            return importlib.import_module(name)
    except Exception as error:  # a native library that does not load can raise nearly anything
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{name} is missing or broken ({cause}).\n{INSTALL_HELP}") from error
