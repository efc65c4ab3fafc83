"""A program that trains on two ranks and kills one again and again. It forks them, to import only once.

python -m tests.killing FOLDER SETTING...
"""

import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from bundlerec.data.prepared import PreparedDataset
from bundlerec.jobs import train
from bundlerec.parallel.extras import require
from bundlerec.parallel.network import LOOPBACK
from bundlerec.training import checkpoints, loop
from bundlerec.training.composing import compose_config

KILLS = 20
# The functions inside which a rank dies, and within how many calls of any kind from their start.
MOMENTS = {
    "step": (loop.Loop._train_epoch, 9000),
    "validation": (loop.Loop._validate, 3000),
    "checkpoint": (checkpoints.Checkpoints._write, 2500),
    "commit": (checkpoints.publish, 40),
    "loading": (checkpoints.Checkpoints.load, 500),
    "saving the model": (train.SavedModel.save, 500),
}


def die_inside(function, entries, calls):
    """kill -9, that many calls after the function is entered for that time."""

    def watch(frame, event, argument):
        nonlocal entries, calls
        entries -= event == "call" and frame.f_code is function.__code__
        calls -= entries <= 0 and event in ("call", "c_call")
        if calls < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def rank_main(rank, store, out, config, death):
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank))
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    if death:
        die_inside(*death)
    train.run_job(config, "data", partial(PreparedDataset, Path(os.environ["DATA"])), out)


def main(folder, *settings):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, DS_ACCELERATOR="cpu")
    torch.set_num_threads(1)
    for library in ("torchrec", "deepspeed", "bundlerec.parallel.sharded", "scipy.optimize", "torch._dynamo"):
        require(library)
    config = compose_config(settings)
    gc.freeze()  # else each child's first collection copies all that was imported
    attempts, fork, rng = itertools.count(), multiprocessing.get_context("fork"), random.Random(0)

    def attempt(name, victim=0, death=None):
        store, out = f"{folder}/store{next(attempts)}", Path(folder, name)
        ranks = [
            fork.Process(target=rank_main, args=(r, store, out, config, r == victim and death), daemon=True)
            for r in (0, 1)
        ]
        for rank in ranks:
            rank.start()
        ranks[victim].join(120)
        died = time.monotonic()
        ranks[1 - victim].join(60)
        return {
            "statuses": [ranks[victim].exitcode, ranks[1 - victim].exitcode],
            "survived_seconds": time.monotonic() - died,
            "half_written": any(out.glob("checkpoints/partial*")),
        }

    kinds = [*rng.sample(["step", "checkpoint"] * 6 + ["commit", "validation"] * 3 + ["loading"], KILLS - 1)]
    results = []
    for kind in [*kinds, "saving the model"]:
        function, span = MOMENTS[kind]
        victim = 0 if kind in ("commit", "saving the model") else rng.randrange(2)
        entries = rng.randint(1, 2) if kind == "checkpoint" else 1
        results.append(attempt("killed", victim, (function, entries, rng.randrange(span))))
    print(json.dumps({"kills": results, "ends": [attempt("killed"), attempt("whole")]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
