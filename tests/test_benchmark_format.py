import re

import pytest

from bundlerec import UserError
from bundlerec.data.interactions import NAMES
from bundlerec.data.opening import open_dataset
from tests.support import dense, public_data

SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "BOM": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\t\n"),
    "spaces": lambda text: text.replace("\t", "  "),
    "trailing tabs": lambda text: text.replace("\n", "\t\n"),
    "commas": lambda text: text.replace("\t", ","),
    "quotes and semicolons": lambda text: re.sub(r"(\d+)", r'"\1"', text).replace("\t", ";"),
    "floats": lambda text: re.sub(r"\d+", lambda number: f"{int(number[0]):e}", text),
    "reversed": lambda text: "".join(text.splitlines(keepends=True)[::-1]),
}


def test_the_files_become_the_same_relations(files, shop):
    read = open_dataset(str(files)).dataset
    for name in NAMES:
        assert (dense(getattr(read.interactions, name)) == dense(getattr(shop.interactions, name))).all()
    for split, relation in shop.held_out.items():
        assert (dense(read.held_out[split]) == dense(relation)).all()


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(files, form):
    clean = open_dataset(str(files)).fingerprint
    for file in files.iterdir():
        file.write_bytes(SAVED_AS[form](file.read_text()).encode())
    assert open_dataset(str(files)).fingerprint == clean


def test_repeated_pairs_the_other_name_and_macos_twins(files):
    clean = open_dataset(str(files)).fingerprint
    (files / "user_item.txt").write_text((files / "user_item.txt").read_text() * 2)
    (files / "user_bundle_tune.txt").rename(files / "user_bundle_valid.txt")
    (files / "._shop_data_size.txt").write_bytes(b"\0\5")
    assert open_dataset(str(files)).fingerprint == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bundle_item.txt", None, "bundle_item.txt is missing"),
        ("shop_data_size.txt", None, "data_size.txt is missing"),
        ("user_bundle_test.txt", b"", "user_bundle_test.txt is empty"),
        ("bundle_item.txt", b"\r\n \n", "bundle_item.txt is empty"),
        ("bundle_item.txt", b"0\t1\n\n97\t1\n", "bundle_item.txt, line 3: bundle id 97 is outside 0 to 96"),
        ("user_item.txt", b"0\t1\n0\t-1\n", "user_item.txt, line 2: item id -1 is outside"),
        ("user_item.txt", b"0\t4294967297\n", "user_item.txt, line 1: item id 4294967297 is outside"),
        ("user_item.txt", b"user\titem\n0\t1\n", "user_item.txt, line 1: expected 2 whole numbers"),
        ("user_item.txt", b"0\t1\n2\n", "user_item.txt, line 2: expected 2"),
        ("user_item.txt", b"0\t1\t5\n", "user_item.txt, line 1: expected 2"),
        ("user_item.txt", b"0\tnan\n", "user_item.txt, line 1: expected 2"),
        ("user_item.txt", b"0\t1.5\n", "user_item.txt, line 1: expected 2"),
        ("user_item.txt", b"0\t1\n\xe9\t1\n", "user_item.txt, line 2: expected 2"),
        ("user_item.txt", "0\t1\n".encode("utf-16"), "user_item.txt, line 1: this is not UTF-8"),
        ("shop_data_size.txt", b"301\t97\n", "shop_data_size.txt, line 1: expected 3"),
        ("shop_data_size.txt", b"2000000000\t97\t203\n", "line 1: user count 2000000000 is outside"),
        ("user_bundle_valid.txt", b"0\t1\n", "has both user_bundle_tune.txt and user_bundle_valid.txt"),
    ],
)
def test_bad_files_are_named(files, cache, name, content, message):
    (files / name).unlink() if content is None else (files / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_dataset(str(files))
    assert not list(cache.rglob("*.tar"))


def test_youshu_has_its_published_size():
    public_data("youshu")
    shop = open_dataset("youshu").dataset
    relations = shop.interactions
    assert (relations.users, relations.bundles, relations.items) == (8039, 4771, 32770)
    assert relations.user_item.pairs == 138_515
    assert relations.user_bundle.pairs + sum(pairs.pairs for pairs in shop.held_out.values()) == 49_351
