"""The folder `configs/`, and a user's own."""

import re
import shutil
import sys

import pytest

import bundlerec
from bundlerec.models import MODELS
from bundlerec.training.composing import compose_config
from tests.support import ROOT, run_process


def test_every_model_and_layout_has_a_file_that_composes():
    assert {file.stem for file in (ROOT / "configs/model").iterdir()} == set(MODELS)
    for name, model in MODELS.items():
        assert compose_config([f"model={name}"]).model == model.Config(name=name)
    layouts = {
        compose_config([f"layout={file.stem}"]).parallel for file in (ROOT / "configs/layout").iterdir()
    }
    assert len(layouts) == 4


@pytest.mark.parametrize("name", MODELS)
def test_a_model_files_examples_are_settings(name, tmp_path):
    lines = re.findall(r"^#   (.*)", (ROOT / f"configs/model/{name}.yaml").read_text(), re.MULTILINE)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("\n".join([f"defaults: [{name}, _self_]", *lines]))
    config = compose_config([f"config_dir={tmp_path}", "model=mine"]).model
    assert config.name == name and (config != MODELS[name].Config(name=name)) == bool(lines)


def test_a_users_own_folder_in_a_sweep(cli, data, tmp_path):
    (folder := tmp_path / "my configs/experiment").mkdir(parents=True)
    (folder / "quick.yaml").write_text(
        "# @package _global_\ndefaults: [{override /model: mfbpr}]\nepochs: 1\n"
    )
    words = [
        f"config_dir={folder.parent}",
        "experiment=quick",
        "seed=0,1",
        f"data={data}",
        f"out={tmp_path}/runs",
    ]
    assert cli("train", "--multirun", *words)[0] == 0
    assert bundlerec.compare(tmp_path / "runs")[0]["group"] == "mfbpr"


def test_the_wheel_has_the_configs(tmp_path):
    assert (
        run_process(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT
        ).returncode
        == 0
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    program = (
        "from bundlerec.training.composing import *; print(CONFIGS, "
        "compose_config(['layout=large']).parallel.zero)"
    )
    found = run_process([sys.executable, "-c", program], cwd=tmp_path / "site")
    assert found.stdout.split() == [str(tmp_path / "site/bundlerec/configs"), "2"], found.stderr
