"""The command line parses and prints. Each verb is a module whose docstring is its help."""

import atexit
import gc
import io
import logging
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from bundlerec.cli.arguments import Arguments, suggestion
from bundlerec.errors import Stopped, UserError

VERBS = (
    "demo",
    "import",
    "inspect",
    "train",
    "evaluate",
    "check",
    "refit",
    "recommend",
    "generate",
    "similar",
    "explain",
    "vectors",
    "compare",
    "doctor",
)
# How long the other ranks of a node leave its first rank to report a mistake that they all met.
DEFERENCE_SECONDS = 10
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _verb(name: str) -> ModuleType:
    if name not in VERBS:
        raise UserError(f"unknown verb {name}{suggestion(name, VERBS)} The verbs are {', '.join(VERBS)}")
    return import_module(f"bundlerec.cli.{name}")


def _overview() -> str:
    verbs = "\n".join(f"  {name:<11}{str(_verb(name).__doc__).splitlines()[0]}" for name in VERBS)
    return f"usage: bundlerec VERB key=value ...\n\n{verbs}\n\nexample: bundlerec train --help"


def _start_logging() -> None:
    logger = logging.getLogger("bundlerec")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _run(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview())
    elif words[0] == "--version":
        print(import_module("importlib.metadata").version("bundlerec"))
    elif {"-h", "--help"} & set(words):
        print(_verb(words[0]).__doc__, end="")
    else:
        _start_logging()
        return _verb(words[0]).run(Arguments(words[1:])) or 0
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    # Older launchers pass the local rank as an argument as well as in the environment.
    words = [
        w
        for w in (sys.argv[1:] if argv is None else argv)
        if not w.startswith(("--local_rank", "--local-rank"))
    ]
    try:
        return _run(words)
    except BrokenPipeError:  # as with `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(DEFERENCE_SECONDS)  # torchrun ends this rank as soon as another exits
        print(f"bundlerec: {error}", file=sys.stderr)
        return 2
    except UnicodeEncodeError as error:
        print(f"bundlerec: this locale cannot hold {error.object!a}: set LC_ALL=C.UTF-8", file=sys.stderr)
        return 2
    except Stopped as stop:
        logging.getLogger("bundlerec").info("bundlerec: %s", stop)
        return os.EX_TEMPFAIL
    except KeyboardInterrupt:
        print("bundlerec: interrupted", file=sys.stderr)
        return 130


def command() -> int:
    """`main`, in a process of its own. A sixth of starting and ending would go on collecting garbage."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # cron's locale is often ASCII, and ids and titles are not
            stream.reconfigure(
                encoding="utf-8" if stream.encoding == "ascii" else None, errors="backslashreplace"
            )
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    return main()
