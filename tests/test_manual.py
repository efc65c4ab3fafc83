"""The manual's examples, with small shops standing in for the public data, and one epoch for a whole run.

The tutorial and the page on adding a model have tests of their own. So have torchrun and SLURM, whose lines
here are held to naming files and verbs that exist.
"""

import re
import shlex
from functools import partial

import pytest

import bundlerec
from bundlerec.cli import VERBS
from bundlerec.data.generated import ShopShape, generate_shop
from tests.support import ROOT, write_benchmark_files
from tests.test_orders import LINES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_ELSEWHERE = ("tutorial", "adding-a-model")
SHOP = ShopShape(users=150, bundles=40, items=60, user_bundle_pairs=900, user_item_pairs=900, tastes=4)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def shortened(words):
    if words[0] != "train":
        return words
    return [*(re.sub(r"n_trials=\d+", "n_trials=2", word) for word in words), "epochs=1", "orders.trees=5"]


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.stem not in TESTED_ELSEWHERE and (commands(p) or blocks(p, "python"))],
    ids=lambda page: page.stem,
)
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    write_benchmark_files(generate_shop(SHOP), tmp_path / "named/youshu")
    monkeypatch.setenv("BUNDLEREC_DATA", str(tmp_path / "named"))
    monkeypatch.chdir(tmp_path)
    LINES.to_csv("orders.csv.gz", index=False)
    for program, *words in commands(page):
        if program == "bundlerec":
            status, _, err = cli(*shortened(words))
            assert status == 0, f"{words}\n{err}"
    brief = partial(bundlerec.train, "orders.trees=5", epochs=1)
    monkeypatch.setattr(bundlerec, "train", brief, raising=False)
    for code in blocks(page, "python"):
        exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_names_only_what_exists(page):
    text = page.read_text("utf-8")
    for file in re.findall(r"\b(?:benchmarks|bundlerec|launcher|slurm|tests)/[\w/-]+\.\w+", text):
        assert (ROOT / file).exists()
    for module in re.findall(r"python -m (benchmarks\.\w+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()
    for verb in re.findall(r"(?:`|-m |bin/)bundlerec ([a-z]+)", text):
        assert verb in VERBS
    for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", text):
        file = page.parent / (target or page.name)
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
