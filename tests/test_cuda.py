import os
import sys
import time

import numpy as np
import pytest
import torch

import bundlerec
from bundlerec.data.prepared import PreparedDataset
from bundlerec.data.stream import batches
from bundlerec.models.base import Step
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World
from bundlerec.training.composing import compose_config
from bundlerec.training.learner import Learner
from tests.support import (
    BUNDLEREC,
    LEARNED,
    ROOT,
    curves,
    for_heads,
    need_distributed,
    on_loopback_only,
    run_process,
)
from tests.test_two_hosts import install_faulty_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


SETTINGS = [*(f"model={name}" for name in LEARNED), "experiment=bridge_authors", "model.graph=sampled"]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_gpu_agrees_with_the_cpu(data, tmp_path, setting):
    for device in ("cpu", "cuda"):
        bundlerec.train(setting, data=data, out=tmp_path / device, epochs=2, device=device)
    np.testing.assert_allclose(
        *(curves(tmp_path / device)["loss/total"][:10] for device in ("cpu", "cuda")), rtol=0.01
    )

    on_cpu, on_gpu = (bundlerec.load(tmp_path / "cuda", device) for device in ("cpu", "cuda"))
    assert on_gpu.evaluate()["test"] == pytest.approx(on_cpu.evaluate()["test"], abs=0.01)
    if on_gpu.scorer.generates:
        for method in ("beam", "sample"):
            assert on_gpu.generate(size=3, count=2, method=method).num_rows == 301 * 6


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", LEARNED)
def test_a_whole_graph_step_never_waits_for_the_gpu(data, name, precision):
    dataset, config = PreparedDataset(data), compose_config([f"model={name}"]).model
    layout, world = Layout(precision=precision).resolved(), World(torch.device("cuda", 0))
    learner, step = Learner(config, dataset.dataset.interactions, layout, 0, world), Step(0, 0, "hard")
    plan = learner.prepare(next(batches(dataset.streams[learner.model.stream], 50, 0, 0)).records, step)
    first = learner.step(plan, step).read()  # this one copies the dropout masks and the sampler
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = learner.step(plan, step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(second.read().values()) < sum(first.values())


@pytest.mark.parametrize("zero", [0, 2])
def test_nccl_deepspeed_and_torchrec_run_in_a_lone_process(data, tmp_path, zero):
    need_distributed()
    settings = ["model.graph=sampled", "epochs=1", f"data={data}"]
    libraries = ["parallel.tables=torchrec", "parallel.engine=deepspeed", f"parallel.zero={zero}"]
    for name, more in {"a": libraries, "b": []}.items():
        job = run_process([*BUNDLEREC, "train", *settings, *more, f"out={tmp_path / name}"])
        assert job.returncode == 0, job.stderr
    np.testing.assert_allclose(*(curves(tmp_path / name)["loss/total"][:5] for name in "ab"), rtol=0.01)


several_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs several GPUs")


def on_every_gpu(words, folder):
    command = on_loopback_only(f"{ROOT}/launcher/node.sh train {' '.join(words)}")
    return run_process(command, cwd=folder, env=os.environ | {"BUNDLEREC_VENV": sys.prefix, "STUCK": ""})


@several_gpus
@pytest.mark.parametrize("graph", ["whole", "sampled"])
def test_every_gpu_on_nccl_equals_one(data, tmp_path, graph):
    need_distributed()
    quiet = for_heads("joint", {"message_dropout": 0, "own_dropout": 0, "dropout": 0})
    settings = [f"model.graph={graph}", "epochs=2", "parallel.workers=2", *quiet]
    job = on_every_gpu([*settings, f"data={data}", "out=all"], tmp_path)
    assert job.returncode == 0, job.stderr
    bundlerec.train(*settings, data=data, out=tmp_path / "one")
    np.testing.assert_allclose(*(curves(tmp_path / n)["loss/total"][:20] for n in ("all", "one")), rtol=1e-3)


@several_gpus
def test_one_rank_that_raises_alone_ends_an_nccl_job(data, tmp_path):
    need_distributed()
    install_faulty_model(tmp_path)
    job = on_every_gpu(["model=faulty", f"data={data}", "out=run"], tmp_path)
    assert job.returncode and "no room for this batch" in job.stderr
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 30
