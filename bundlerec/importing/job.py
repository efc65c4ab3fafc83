"""The `import` verb."""

import logging
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb

from bundlerec.data.dataset import Dataset, Split, write_dataset
from bundlerec.data.encoders import encoded, own_vectors
from bundlerec.data.features import StoredFeatures
from bundlerec.data.opening import cache_folder
from bundlerec.data.prepared import PreparedDataset
from bundlerec.data.remote import Remote, is_address
from bundlerec.errors import UserError
from bundlerec.evaluation.inspection import summary
from bundlerec.evaluation.task import split_statistics, why_not_evaluable
from bundlerec.importing import catalogue, times
from bundlerec.importing.database import Database
from bundlerec.importing.ids import clean_ids
from bundlerec.importing.numbering import numbered_dataset
from bundlerec.importing.purchases import gather_purchases
from bundlerec.importing.reading import Reader
from bundlerec.importing.request import COLUMN_SETTINGS, IMPORTED, NO_COLUMN, ImportRequest
from bundlerec.importing.splitting import (
    SALES,
    choose_cuts,
    split_at_random,
    split_by_time,
    split_undated_orders,
)
from bundlerec.storage import MANIFEST, scratch_beside

log = logging.getLogger(__name__)


def _check_sources(tables: dict[str, Any]) -> None:
    if "orders" in tables and tables.keys() & {"user_bundle", "user_item"}:
        raise UserError("give orders=, or user_bundle= and user_item=, but not both kinds")
    if "orders" not in tables and not {"user_bundle", "bundle_item"} <= tables.keys():
        raise UserError("give user_bundle= and bundle_item=, or orders=; --help gives an example")


def _split(database: Database, request: ImportRequest) -> tuple[Split, str]:
    """Also SQL for the side of a guest's line."""
    cuts = {name: getattr(request, name) for name in ("valid_from", "test_from")}
    dated = database.one(f"SELECT count(sold_at) {SALES}") > 0
    by_time = request.split == "time" or (request.split == "auto" and dated)
    if (by_time or any(cuts.values())) and not (by_time and dated):
        raise UserError(
            "valid_from=, test_from= and split=time need a split by time, and sales with a time column"
        )
    if not by_time:
        return Split(by="random"), (split_undated_orders if database.plain_orders else split_at_random)(
            database, request.seed
        )
    valid_from, test_from = choose_cuts(
        database, *(text and times.from_text(n, text) for n, text in cuts.items())
    )
    split = Split(by="time", valid_from=times.as_text(valid_from), test_from=times.as_text(test_from))
    return split, split_by_time(database, valid_from, test_from)


def _read_dataset(database: Database, tables: dict[str, Any], request: ImportRequest) -> Dataset:
    reader = Reader(database, request)
    for table in sorted(tables):  # the catalogue first, since it is small and may be refused
        reader.read(table, tables[table])
        if table == "bundle_item":
            catalogue.check_sizes(database, "FROM bundle_item")
    for setting, name in request.columns.items():
        if setting not in reader.used and name.casefold() != NO_COLUMN:
            raise UserError(f"{setting}={name}: no table that takes this setting has a column of that name")
    database.plain_orders = "bundle_item" not in tables and not database.one(
        "SELECT count(parent_) FROM orders"
    )
    if "orders" in tables and "user" not in database.roles["orders"]:
        if not database.plain_orders:
            raise UserError(
                "orders= has no user column, which ranking bundles needs: name it with user_column="
            )
        log.warning(
            "orders= has no user column, so every order is a guest's. If it has, name it with user_column="
        )
    clean_ids(database, request.trim)
    catalogue.tidy_catalogue(database)
    gather_purchases(database, request)
    split, side = _split(database, request)
    catalogue.check_sold_bundles(database)
    return _with_vectors(numbered_dataset(database, split, side), request)


def _with_vectors(dataset: Dataset, request: ImportRequest) -> Dataset:
    if not (request.text_encoder or request.vectors):
        return dataset
    if request.text_encoder and (request.vectors or "item" not in dataset.features):
        raise UserError("text_encoder= needs titles or categories, and cannot go with vectors=")
    stored = dataset.features.get("item") or StoredFeatures.unknown(len(dataset.ids["item"]))
    if request.text_encoder:
        vectors = encoded(request.text_encoder, *stored.as_of(2)[:2])
    else:
        vectors = own_vectors(Path(request.vectors or "").expanduser(), dataset.ids["item"])
    split = dataset.split.model_copy(update={"text_encoder": request.text_encoder})
    return replace(
        dataset, split=split, features=dataset.features | {"item": stored._replace(vectors=vectors)}
    )


def _is_same(stored: Dataset, new: Dataset) -> bool:
    if not stored.events:  # as format 1 has none
        new = replace(new, events=None, features={}, latest_contents=stored.latest_contents)
    titles = [[names.titles for names in dataset.ids.values()] for dataset in (stored, new)]
    return stored.fingerprint() == new.fingerprint() and titles[0] == titles[1]


def import_data(*, out: str | os.PathLike[str], **settings: Any) -> dict[str, Any]:
    """Turn a shop's tables into a data set.

    Args:
        out: A new folder, or an address in object storage.
        settings: The tables `orders`, `user_bundle`, `user_item`, `bundle_item`, `items` and `bundles`: each
        a file, a folder, a glob, or a DataFrame of pandas, Polars or Arrow. `user_column` and the like name
            a column, and `**{"orders.user_column": ...}` does so for one table. The rest are
            `ImportRequest`'s.

    Returns:
        The data set's sizes, its split, and what became of the rows.
    """
    tables = {table: source for table in IMPORTED if (source := settings.pop(table, None)) is not None}
    columns = {key: str(name) for key in COLUMN_SETTINGS if (name := settings.pop(key, None))}
    (request := ImportRequest.checked(settings)).columns.update(columns)
    _check_sources(tables)
    taken = UserError(f"out={out} exists and holds something else. Choose a new folder, or delete that one")
    if not is_address(out):
        return _import_into(Path(out).expanduser(), tables, request, taken)
    (remote := Remote(str(out))).names()  # so that wrong credentials show before the work
    cache_folder().mkdir(parents=True, exist_ok=True)
    with scratch_beside(cache_folder() / "upload") as scratch:
        found = _import_into(scratch / "data", tables, request, taken)
        if not remote.upload(scratch / "data"):
            raise taken
    return found


def _import_into(
    folder: Path, tables: dict[str, Any], request: ImportRequest, taken: UserError
) -> dict[str, Any]:
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise taken

    with scratch_beside(folder) as scratch:  # there is room for data there, and /tmp is often in memory
        try:
            with closing(Database(scratch)) as database:
                dataset = _read_dataset(database, tables, request)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise UserError(f"cannot import in {scratch.parent}: {str(error).splitlines()[0]}") from error
    if not (folder / MANIFEST).exists():
        write_dataset(dataset, folder)
    elif not _is_same(PreparedDataset(folder).dataset, dataset):
        raise taken
    if not dataset.interactions.bundles:
        return summary(dataset) | {"support": {}, "objection": None}
    facts = split_statistics(dataset)
    return summary(dataset) | {"support": facts, "objection": why_not_evaluable(dataset, facts)}
