"""GPUs that cannot be used are refused.

There is none here, so what the driver and torch report is stood in for.
"""

import os

import pytest
import torch

import bundlerec
from bundlerec import UserError
from bundlerec.parallel import devices
from bundlerec.parallel.world import timeout


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.104.05\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_training_does_not_fall_back_to_the_cpu_unasked(old_driver, data, run, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"driver 535\.104\.05.*580 or later.*device=cpu"):
        bundlerec.train(data=data, out=tmp_path / "run")
    assert [finding.check for finding in bundlerec.doctor() if finding.status == "failed"] == ["device"]
    assert bundlerec.recommend(run, k=1).num_rows == 301
    assert devices.choose_device("cpu", training=True).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto", training=True).type == "cpu"


@pytest.mark.parametrize(
    ("capability", "refused_by"),
    [((7, 0), "torch"), ((7, 5), "FBGEMM"), ((8, 9), None), ((9, 0), None), ((12, 1), "FBGEMM")],
)
def test_a_gpu_with_no_kernels(monkeypatch, capability, refused_by):
    built = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_120"]
    facts = {"is_available": True, "device_count": 1, "get_arch_list": built, "set_device": None}
    for name, value in (facts | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    try:
        devices.check_fbgemm(devices.choose_device("auto", training=True), "cuda")
        refuser = None
    except UserError as error:
        refuser = str(error).split()[0]
    assert refuser == refused_by


def test_the_timeout_is_a_setting(monkeypatch):
    monkeypatch.setenv("BUNDLEREC_TIMEOUT_SECONDS", "90")
    assert timeout().total_seconds() == 90
    monkeypatch.setenv("BUNDLEREC_TIMEOUT_SECONDS", "1h")
    with pytest.raises(UserError, match="whole number of seconds"):
        timeout()
