import json
import os
import re
import shutil
import sys

import pytest

from bundlerec.cli import VERBS
from tests.support import BUNDLEREC, ROOT, run_process


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_an_example(cli, verb):
    status, out, _ = cli(verb, "--help")
    assert status == 0
    assert f"bundlerec {verb}" in out.partition("example")[2]
    assert verb in cli("--help")[1]


def test_help_does_not_import_torch():
    program = "import sys; from bundlerec.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    assert run_process([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "unknown verb trian; did you mean train?"),
        ("train out={out}", "data= is required"),
        ("train dta={data} out={out}", "unknown setting dta; did you mean data?"),
        ("train --data {data}", "settings are written key=value"),
        ("{train} model.lyers=2", "unknown setting model.lyers; did you mean model.layers?"),
        ("{train} +model.lyers=2", "unknown setting model.lyers"),
        ("{train} lr=0.1", "did you mean model.lr?"),
        ("{train} model=bgnc", "model=bgnc is unknown; the models are joint"),
        ("{train} model=popularity model.dim=3", "unknown setting model.dim"),
        ("{train} experiment=none", "the experiments are bgcn_authors"),
        ("{train} model=overlap experiment=bgcn_paper", "unknown setting model."),
        ("{train} epochs=0", "epochs=0: input should be greater than 0"),
        ("{train} epochs=many", "epochs=many: input should be a valid integer"),
        ("{train} epochs=", "epochs=: input should be"),
        ("{train} seed=1,2", "seed=1,2 gives several values"),
        ("{train} seed=[1", "cannot read the setting seed=[1"),
        ("{train} seed=${{nothing}}", "nothing"),
        ("{train} model.lr=nan", "model.lr=nan"),
        ("{train} model.message_dropout=1", "model.message_dropout=1: input should be less than 1"),
        ("{train} model.levels=all", "model.levels=all: input should be 'both', 'item' or 'bundle'"),
        ("{train} parallel.tables=big", "parallel.tables=big"),
        ("{train} monitor=[auc]", "choose among recall@K"),
        ("train data={out}/nowhere out={out}", "is neither a folder nor a benchmark"),
        ("train data={data} out={run}/metrics.json/run", "metrics.json"),
        ("evaluate", "run= is required"),
        ("evaluate run={out}", "does not exist"),
        ("evaluate run={data}", "does not describe a bundlerec model"),
        ("evaluate run={run}/checkpoints", "holds no model"),
        ("evaluate run={run} device=tpu", "device=tpu"),
        ("recommend run={run} user=[1]", "unknown setting user; did you mean users?"),
        ("recommend run={run} users=[1", "cannot read users=[1"),
        ("recommend run={run} k=0", "k=0: input should be greater than 0"),
        ("recommend run={run} k=ten", "k=ten"),
        ("recommend run={run} history=test", "history=test"),
        ("recommend run={run} out={out}.xlsx", "must end in one of .csv"),
        ("recommend run={run} out={run}/metrics.json/top.csv", "cannot write"),
    ],
)
def test_a_mistake_gets_one_plain_line(cli, data, run, tmp_path, words, message):
    paths = {
        "data": data,
        "run": run,
        "out": tmp_path / "out",
        "train": f"train {'' if 'model=' in words else 'model=bgcn'} data={data} out={tmp_path}/out",
    }
    status, out, err = cli(*words.format(**paths).split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["1.10", "my runs/größe (1), a=b", "${x}"])
def test_paths_are_taken_as_typed(cli, files, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(files, f"{name}0")
    assert cli("--local_rank=0", "train", "model=popularity", f"data={name}0", f"out={name}")[0] == 0
    recall = json.loads((tmp_path / name / "metrics.json").read_text())["test"]["recall@20"]
    assert f"{recall:.4f}" in cli("evaluate", f"run={name}")[1]


def test_settings_are_listed_with_a_preset_and_overrides(cli):
    out = cli("train", "experiment=bgcn_paper", "model.dim=7", "--settings")[1]
    values = dict(line.split()[:2] for line in out.splitlines())
    assert (values["model.normalisation"], values["model.dim"], values["seed"]) == ("mean", "7", "0")


def test_the_demo_shows_all_four_verbs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("demo", "epochs=2", "orders.trees=10")
    _, *tables = re.split(r"^(?:recommend|generate|complete|propose): .*", out, flags=re.MULTILINE)
    assert status == 0 and [len(table.strip().splitlines()) - 1 for table in tables] == [12, 5, 5, 9]
    assert tables[2].count(" camping ") == 5  # the theme of the item in the cart
    assert not list(tmp_path.iterdir())


def test_doctor():
    job = run_process([*BUNDLEREC, "doctor"])
    assert job.returncode == 0, job.stdout
    assert ["collective", "ok"] in [line.split()[:2] for line in job.stdout.splitlines()]


@pytest.mark.parametrize(
    ("module", "error", "setting"),
    [
        ("torchrec", "OSError('libtorch_cuda.so')", "tables=torchrec"),
        ("deepspeed", "ModuleNotFoundError('none')", "engine=deepspeed"),
    ],
)
def test_a_broken_or_missing_library_says_how_to_install_it(data, tmp_path, module, error, setting):
    (tmp_path / f"{module}.py").write_text(f"raise {error}")
    job = run_process([*BUNDLEREC, "train", f"data={data}", "out=run", f"parallel.{setting}"], cwd=tmp_path)
    assert job.returncode == 2
    assert f"{module} is missing or broken" in job.stderr
    assert 'pip install ./launcher/fbgemm-cpu ".[distributed]"' in job.stderr
    assert "Traceback" not in job.stderr
    assert not (tmp_path / "run").exists()


def test_the_wheel_trains_outside_the_checkout(files, tmp_path):
    assert (
        run_process(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT
        ).returncode
        == 0
    )
    site, (wheel,) = tmp_path / "site", tmp_path.glob("*.whl")
    run_process(
        [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel],
        check=True,
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert (
        str(site)
        in run_process([sys.executable, "-c", "import bundlerec; print(bundlerec)"], **options).stdout
    )
    job = run_process(
        [site / "bin/bundlerec", "train", "experiment=bgcn_paper", f"data={files}", "out=run", "epochs=1"],
        **options,
    )
    assert job.returncode == 0, job.stderr
    assert (tmp_path / "run/metrics.json").exists()
