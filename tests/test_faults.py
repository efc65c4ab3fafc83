"""Kills, signals, a full disk and damaged checkpoints."""

import json
import os
import shutil
import signal
import sys

import pytest
import torch

import bundlerec
from bundlerec import UserError, storage
from bundlerec.training.learner import Learner
from tests.support import (
    BUNDLEREC,
    ROOT,
    assert_same_run,
    flip_a_bit,
    metrics_of,
    need,
    need_distributed,
    run_process,
    weights_of,
)


@pytest.mark.slow
def test_one_rank_killed_at_twenty_moments_always_ends_the_job_which_resumes_exactly(data, tmp_path):
    need_distributed()
    settings = [
        "model=joint",
        "model.heads=[pooled,bgcn]",
        "model.graph=sampled",
        "model.dim=8",
        "device=cpu",
    ]
    settings += ["epochs=12", "epoch_steps=3", "checkpoint_seconds=0", "model.patience=99", "parallel.zero=2"]
    command = [sys.executable, "-m", "tests.killing", tmp_path, *settings]
    job = run_process(command, env=os.environ | {"DATA": str(data), "OMP_NUM_THREADS": "1"}, cwd=ROOT)
    assert job.returncode == 0, job.stderr
    results = json.loads(job.stdout)
    assert [kill["statuses"] for kill in results["kills"]] == [[-signal.SIGKILL, 1]] * 20
    assert sum(kill["half_written"] for kill in results["kills"]) >= 3
    assert [end["statuses"] for end in results["ends"]] == [[0, 0]] * 2
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    torch.testing.assert_close(weights_of(killed), weights_of(whole), rtol=0, atol=0)
    assert metrics_of(killed)["test"] == metrics_of(whole)["test"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_step_in_hand(cli, data, run, tmp_path, monkeypatch, number):
    take_step, before = Learner.step, signal.getsignal(number)

    def signalled(learner, plan, step):
        if step.number == 36:
            signal.raise_signal(number)
        return take_step(learner, plan, step)

    command = ["train", "model=bgcn", f"data={data}", f"out={tmp_path}", "device=cpu"]
    monkeypatch.setattr(Learner, "step", signalled)
    status, out, err = cli(*command)
    assert (status, out) == (75, "") and "saved step 37" in err
    assert signal.getsignal(number) == before
    assert "resuming from step 37" in cli(*command)[2]
    assert_same_run(tmp_path, run)


def test_a_full_disk_keeps_the_previous_checkpoint(data, run, tmp_path):
    isolated = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"]), "bash", "-c"]
    (tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1100k none {tmp_path}/disk"  # one checkpoint fits, and two do not
    need(run_process([*isolated, mount]).returncode == 0, "needs a mount namespace")
    train = f"{' '.join(BUNDLEREC)} train model=bgcn data={data} device=cpu out={tmp_path}/disk/run"
    job = run_process([*isolated, f"{mount}; {train}; echo $?; cp -r {tmp_path}/disk/run {tmp_path}"])
    assert job.stdout == "2\n" and "No space left" in job.stderr and "Traceback" not in job.stderr
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000000016"]
    bundlerec.train(model="bgcn", data=data, out=tmp_path / "run", device="cpu")
    assert_same_run(tmp_path / "run", run)


@pytest.fixture
def unfinished(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "metrics.json").unlink()
    return copy


DAMAGES = {
    "was altered": lambda folder: flip_a_bit(folder / "rank-00000.safetensors"),
    "was cut": lambda folder: os.truncate(folder / "rank-00000.safetensors", 99),
    "is damaged": lambda folder: os.truncate(folder / "manifest.json", 0),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_newest_checkpoint_falls_back_and_says_so(cli, data, run, unfinished, damage):
    older, newest = sorted((unfinished / "checkpoints").iterdir())
    DAMAGES[damage](newest)
    status, _, err = cli("train", "model=bgcn", f"data={data}", f"out={unfinished}", "device=cpu")
    assert status == 0 and damage in err and f"Falling back to the checkpoint before it, {older.name}" in err
    assert_same_run(unfinished, run)


def test_checkpoints_that_cannot_be_read_are_left_alone(data, unfinished, monkeypatch):
    saved = sorted((unfinished / "checkpoints").iterdir())
    with monkeypatch.context() as patch, pytest.raises(UserError, match="upgrade bundlerec"):
        patch.setitem(storage.FORMAT_VERSIONS, "checkpoint", 0)
        bundlerec.train(model="bgcn", data=data, out=unfinished)
    for folder in saved:
        DAMAGES["was altered"](folder)
    with pytest.raises(UserError, match="no checkpoint is whole"):
        bundlerec.train(model="bgcn", data=data, out=unfinished)
    assert sorted((unfinished / "checkpoints").iterdir()) == saved
