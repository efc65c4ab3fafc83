import numpy as np
import pytest
import torch

import bundlerec
from bundlerec.data.dataset import Dataset
from bundlerec.data.stream import batches
from bundlerec.models.base import Step
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World
from bundlerec.training.config import compose_config
from bundlerec.training.learner import Learner
from tests.support import BUNDLEREC, LEARNED, curves, need_distributed, run_process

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
    dataset, config = Dataset(data), compose_config([f"model={name}"]).model
    layout, world = Layout(precision=precision).resolved(), World(torch.device("cuda", 0))
    learner, step = Learner(config, dataset.shop.relations, layout, 0, world), Step(0, 0, "hard")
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
