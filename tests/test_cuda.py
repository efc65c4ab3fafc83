import numpy as np
import pytest
import torch

import bundlerec
from tests.support import LEARNED, curves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("setting", [*(f"model={name}" for name in LEARNED), "experiment=bridge_authors"])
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
