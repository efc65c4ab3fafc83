"""The folder of text files in which bundle benchmarks are published."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import HELD_OUT, KINDS, MAX_IDS, Dataset, check_bundle_size
from bundlerec.data.interactions import Interactions
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError

log = logging.getLogger(__name__)

FILE_PATTERNS = {
    "size": ["*_data_size.txt"],
    "train": ["user_bundle_train.txt"],
    "valid": ["user_bundle_tune.txt", "user_bundle_valid.txt"],
    "test": ["user_bundle_test.txt"],
    "user_item": ["user_item.txt"],
    "bundle_item": ["bundle_item.txt"],
}
ENCODING = "utf-8-sig"
# Every cell is a whole number, so what a spreadsheet puts between or round them can only be a separator.
SEPARATORS = str.maketrans(',;"', "   ")


def _matches(folder: Path, patterns: list[str]) -> list[Path]:
    # Hidden files are skipped because macOS puts a `._` twin beside each file that it copies.
    return [file for name in patterns for file in sorted(folder.glob(name)) if not file.name.startswith(".")]


def has_any_file(folder: Path) -> bool:
    return any(_matches(folder, patterns) for patterns in FILE_PATTERNS.values())


def find_files(folder: Path) -> dict[str, Path]:
    files = {}
    for role, patterns in FILE_PATTERNS.items():
        found = _matches(folder, patterns)
        if not found and role == "user_item":
            continue
        if not found:
            raise UserError(f"{folder / ' or '.join(patterns)} is missing")
        if len(found) > 1:
            raise UserError(f"{folder} has both {found[0].name} and {found[1].name}: keep one")
        files[role] = found[0]
    return files


def _lines(file: Path) -> Iterator[tuple[int, list[str]]]:
    with file.open(encoding=ENCODING, errors="replace") as stream:
        for number, line in enumerate(stream, 1):
            if "\0" in line:
                raise UserError(f"{file}, line {number}: this is not UTF-8 text; save the file as UTF-8")
            if words := line.translate(SEPARATORS).split():
                yield number, words


def _is_whole(word: str) -> bool:
    try:
        return word.isascii() and "_" not in word and float(word).is_integer()
    except ValueError:
        return False


def _explain(file: Path, limits: dict[str, int]) -> UserError:
    """Find the first bad line. This is slow, so it runs only once the fast reader has objected."""
    for number, words in _lines(file):
        if len(words) != len(limits) or not all(map(_is_whole, words)):
            return UserError(
                f"{file}, line {number}: expected {len(limits)} whole numbers ({', '.join(limits)}) "
                f"separated by tabs, with no header; found {' '.join(words)[:60]!r}"
            )
        for word, (name, limit) in zip(words, limits.items(), strict=True):
            if not 0 <= float(word) < limit:
                return UserError(f"{file}, line {number}: {name} {word} is outside 0 to {limit - 1}")
    return UserError(f"{file} is empty")


def _read_numbers(file: Path, limits: dict[str, int]) -> np.ndarray:
    """One column for each of `limits`, which bound the values from above."""
    try:
        with file.open(encoding=ENCODING) as stream, warnings.catch_warnings(action="ignore"):
            # As floats, because NumPy and pandas often save whole numbers as 1.0 or 1e+00.
            numbers = np.loadtxt((line.translate(SEPARATORS) for line in stream), comments=None, ndmin=2)
    except ValueError:
        raise _explain(file, limits) from None
    if numbers.shape[1] != len(limits) or not ((numbers >= 0) & (numbers < list(limits.values()))).all():
        raise _explain(file, limits)
    if ((whole := numbers.astype(np.int32)) != numbers).any():
        raise _explain(file, limits)
    return whole


def read_dataset(files: dict[str, Path]) -> Dataset:
    counts = _read_numbers(files["size"], {f"{kind} count": MAX_IDS + 1 for kind in KINDS})
    if len(counts) != 1 or not counts.all():
        raise UserError(f"{files['size']} must have one line: the counts of users, bundles and items")
    sizes = dict(zip(KINDS, counts[0].tolist(), strict=True))

    def relation(role: str, row_kind: str, column_kind: str) -> Csr:
        shape = (sizes[row_kind], sizes[column_kind])
        if role not in files:
            return Csr.empty(*shape)
        pairs = _read_numbers(files[role], {f"{row_kind} id": shape[0], f"{column_kind} id": shape[1]})
        return Csr.from_pairs(pairs[:, 0], pairs[:, 1], shape)

    train = relation("train", "user", "bundle")
    held_out = {split: relation(split, "user", "bundle") for split in HELD_OUT}
    for split, pairs in held_out.items():
        if repeated := int(train.contains(pairs.row_ids(), pairs.indices).sum()):
            log.warning("%d pairs of %s are training pairs too, and count as misses", repeated, files[split])
    interactions = Interactions.build(
        train, relation("user_item", "user", "item"), relation("bundle_item", "bundle", "item")
    )
    check_bundle_size(f"a bundle of {files['bundle_item']}", interactions.bundle_item.lengths.max())
    return Dataset(interactions, held_out, {kind: Vocabulary.numbered(sizes[kind]) for kind in KINDS})
