"""A generated shop's exports: customers come back, tastes drift, and kits go in and out of fashion."""

import csv
import os
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from bundlerec.data.generated import THEMES
from bundlerec.errors import UserError
from bundlerec.randomness import generator
from bundlerec.storage import drafted

CUSTOMERS, KITS_PER_THEME, DAYS = 1500, 30, 360
FIRST_DAY = datetime(2026, 1, 1)
GRADES = ("Basic", "Classic", "Compact", "Deluxe", "Light", "Pro", "Travel", "Vintage")
LOYALTY, DRIFT_PER_ORDER, GUEST_SHARE, RETURN_SHARE = 0.85, 0.06, 0.02, 0.03
FASHION_DAYS = 120


def _order_lines(rng: np.random.Generator, kits: list[list[str]], items: list[list[str]]) -> Iterator[tuple]:
    shape = (len(THEMES), KITS_PER_THEME)
    appeal, launches = rng.lognormal(0, 0.8, shape), rng.uniform(-DAYS, DAYS, shape)
    launches[:, 0] = 0  # each theme has a kit from the first day
    for number in range(CUSTOMERS):
        customer, theme = f"{number + 1:05d}", rng.integers(len(THEMES))
        joined = max(0.0, rng.uniform(-DAYS / 2, DAYS))
        for day in np.sort(rng.uniform(joined, DAYS, 1 + rng.poisson((DAYS - joined) / 45))):
            theme = (theme + 1) % len(THEMES) if rng.random() < DRIFT_PER_ORDER else theme
            chosen = theme if rng.random() < LOYALTY else rng.integers(len(THEMES))
            ages = day - launches[chosen]
            weights = appeal[chosen] * np.exp(-np.abs(ages) / FASHION_DAYS) * (ages >= 0)
            skus = [rng.choice(kits[chosen], p=weights / weights.sum())] * (rng.random() < 0.8)
            skus += list(rng.choice(items[chosen], rng.poisson(0.8), replace=False))
            buyer = "" if rng.random() < GUEST_SHARE else customer
            yield from ((day, buyer, sku, 1) for sku in skus)
            if skus and day < DAYS - 5 and rng.random() < RETURN_SHARE:
                yield day + 5, buyer, skus[0], -1


def demo_export(folder: str | os.PathLike[str], seed: int = 0) -> None:
    """Write a generated shop's orders.csv, catalogue.csv and products.csv.

    Args:
        folder: A new folder.
        seed: Decides the shop.
    """
    if (folder := Path(folder).expanduser()).exists():
        raise UserError(f"{folder} exists: choose a new folder")
    rng, catalogue = generator(seed, "export"), []
    titles: dict[str, str] = {}
    items, kits = ([[] for _ in THEMES] for _ in range(2))  # type: ignore[var-annotated]
    for index, (theme, nouns) in enumerate(THEMES.items()):
        for title in (f"{grade} {theme} {noun}" for noun in nouns for grade in GRADES):
            titles[sku := f"{len(titles) + 1:04d}"] = title
            items[index].append(sku)
        for number in range(1, KITS_PER_THEME + 1):
            titles[kit := f"KIT-{theme.upper()}-{number:02d}"] = f"{theme.capitalize()} kit no. {number}"
            kits[index].append(kit)
            catalogue += [(kit, sku) for sku in rng.choice(items[index], rng.integers(3, 7), replace=False)]

    lines = sorted(_order_lines(rng, kits, items))
    numbers = {day: 10_001 + n for n, day in enumerate(dict.fromkeys(line[0] for line in lines))}
    orders = [
        (numbers[day], buyer, sku, quantity, f"{FIRST_DAY + timedelta(days=day):%Y-%m-%d %H:%M:%S}")
        for day, buyer, sku, quantity in lines
    ]
    tables: dict[str, list[tuple]] = {
        "orders": [("Order ID", "Customer ID", "SKU", "Quantity", "Order date"), *orders],
        "catalogue": [("Bundle SKU", "SKU"), *catalogue],
        "products": [("SKU", "Title"), *titles.items()],
    }
    with drafted(folder) as draft:
        draft.mkdir()
        for name, rows in tables.items():
            with (draft / f"{name}.csv").open("w", encoding="utf-8", newline="") as stream:
                csv.writer(stream).writerows(rows)
