"""How well a column's name fits each role.

A name is read as qualifiers, a head noun and key words: `billing customer id`. The head decides the role, so
`customer_group_id` is no customer and `order_item_id` is no order.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from bundlerec.importing.words import vocabulary, words

# Lower is better. None is no fit.
Fit = tuple[int, ...] | None

KEYS = vocabulary("sku skus id ids no nr num number code key ref reference uuid guid identifier hash pk sk")
BARCODES = vocabulary("asin upc ean gtin isbn barcode")
FILLERS = vocabulary("internal external ext unique the of address dim")
BUYERS = vocabulary("user customer client buyer shopper member")
OTHER_BUYERS = vocabulary(
    "cust household consumer purchaser patron subscriber account visitor person contact"
)
NOT_BUYERS = vocabulary(
    "seller vendor supplier merchant staff employee cashier agent rep admin manager by store shop sales "
    "salesperson bank gl ledger referrer referring parent tax vat"
)
PRODUCTS = vocabulary("item product article component stock")
OTHER_PRODUCTS = vocabulary("prod goods variant variation material part child listing")
COMPONENTS = vocabulary("component child part member ingredient content element constituent")
LISTS = vocabulary("items products articles components children parts members ingredients contents")
BUNDLES = vocabulary("bundle kit parent set")
OTHER_BUNDLES = vocabulary("pack package combo box hamper assembly bom outfit meal playlist collection")
ORDERS = vocabulary("order invoice transaction basket receipt")
OTHER_ORDERS = vocabulary("increment cart checkout ticket purchase sale txn trans")
LINES = vocabulary("line lines")
DETAILS = (*LINES, *vocabulary("order orders sales sale billing bill ordered purchased sold"))
CLOCK_WORDS = vocabulary("timestamp datetime time ts at")
DAY_WORDS = vocabulary("date dat dt on datum fecha")
# What a time can be the time of, in falling order of trust.
OCCASIONS = (
    *ORDERS,
    *vocabulary(
        "ordered purchase purchased sale sales sold bought event txn trans checkout placed created creation "
        "create add added submitted booking booked visit"
    ),
)
LATER_OCCASIONS = vocabulary(
    "paid payment payments processed confirmed completed posted post posting document"
)
ZONE_WORDS = vocabulary("utc gmt local unix epoch ms t key id and")
QUANTITIES = vocabulary("quantity qty units")
TITLES = vocabulary("title titles name description desc")
KNOWN = frozenset().union(
    *(KEYS, BARCODES, FILLERS, BUYERS, OTHER_BUYERS, PRODUCTS, OTHER_PRODUCTS, COMPONENTS, LISTS, BUNDLES),
    *(OTHER_BUNDLES, ORDERS, OTHER_ORDERS, DETAILS, CLOCK_WORDS, DAY_WORDS, OCCASIONS, QUANTITIES, TITLES),
    LATER_OCCASIONS,
    vocabulary(
        "email status state type financial cancel cancelled canceled cancellation refunded is unit "
        "price cost category"
    ),
)


class Name(NamedTuple):
    words: tuple[str, ...]
    qualifiers: tuple[str, ...]
    head: str
    key: str  # the most trusted of its key words, if any

    def strangers(self, *expected: str) -> int:
        """How many qualifiers are none of the usual or `expected` ones."""
        return sum(word not in (*DETAILS, *expected) for word in self.qualifiers)

    def has(self, *some: str) -> bool:
        return any(word in some for word in self.words)

    def only(self, *allowed: str) -> bool:
        return all(word in allowed for word in self.words)


@lru_cache(maxsize=4096)
def parse(header: str) -> Name:
    text = re.sub(r":(token|float)(_seq)?$", "", header[:200].strip())  # the types of RecBole's files
    text = re.sub(r"(?i)\be[-_ ]mail", "email", text.replace("#", " no "))
    found = words(text, KNOWN)
    # Words in brackets qualify what stands before them: `Email (Billing)`.
    found = words(re.sub(r"^(.*)[(\[](.*)[)\]]$", r"\2 \1", text), KNOWN) or found
    keys = [key for key in (*KEYS, *BARCODES) if key in found]
    *qualifiers, head = [word for word in found if word not in (*keys, *FILLERS)] or [""]
    return Name(found, tuple(qualifiers), head, keys[0] if keys else "")


def _identifies(name: Name, usual: tuple[str, ...], others: tuple[str, ...], *expected: str) -> Fit:
    """`new customer` and `is bundle` are no ids, so a strange qualifier needs a key word beside it."""
    strangers = name.strangers(*expected)
    if name.head not in (*usual, *others) or (strangers and not name.key):
        return None
    keys = (*KEYS, *BARCODES, "")
    return strangers, name.head not in usual, keys.index(name.key), len(name.qualifiers)


def user(name: Name) -> Fit:
    if set(name.qualifiers) & set(NOT_BUYERS):
        return None
    if name.head in ("email", "mail"):
        return None if name.has("is", "has", "accepts") else (9, name.strangers(*BUYERS, *OTHER_BUYERS))
    return _identifies(name, BUYERS, OTHER_BUYERS, "loyalty")


def _product(name: Name, *expected: str) -> Fit:
    if name.key == "sku" and (name.head in ("", *PRODUCTS, *OTHER_PRODUCTS) or name.words[-1] == "sku"):
        strange_head = name.head not in ("", *PRODUCTS, *OTHER_PRODUCTS, *DETAILS)
        return name.strangers(*PRODUCTS, *expected) + strange_head, 0, 0, name.head not in COMPONENTS
    if not name.head:
        return (0, 1, 99, 0) if name.key in BARCODES or name.words == ("internal", "reference") else None
    numbers_a_line = name.head == "item" and name.key and name.has(*LINES, *ORDERS)
    if numbers_a_line or (name.head == "stock" and not name.key):
        return None
    return _identifies(name, PRODUCTS, OTHER_PRODUCTS, *PRODUCTS, *expected)


def item(name: Name) -> Fit:
    return None if name.has(*BUNDLES) else _product(name)


def component(name: Name) -> Fit:
    """An item in a catalogue, by a name that cannot be the bundle's own."""
    within = (*BUNDLES, *OTHER_BUNDLES, "grouped", "bundled", "included", "sub")
    if name.head in LISTS or name.key == "skus":
        counts_them = name.key in ("no", "nr", "num", "number")
        return None if counts_them or name.strangers(*within, *COMPONENTS) else (1, 0)
    if name.has("parent"):
        return None
    if name.head in COMPONENTS:
        return _identifies(name, COMPONENTS, (), *within)
    return (
        _product(name, *within, *COMPONENTS)
        if name.head in PRODUCTS and name.has(*within, *COMPONENTS)
        else None
    )


def _container(name: Name, others: tuple[str, ...]) -> Fit:
    if name.head in PRODUCTS and name.qualifiers in [("parent",), ("bundle",), ("kit",)]:
        return 2, name.qualifiers != ("parent",), name.head == "item"  # `parent product id`
    return None if name.strangers(*PRODUCTS) else _identifies(name, BUNDLES, others, *PRODUCTS)


def bundle(name: Name) -> Fit:
    return _container(name, OTHER_BUNDLES)


def parent(name: Name) -> Fit:
    numbers_a_line = name.head == "item" and name.key != "sku"
    return None if name.head == "set" or numbers_a_line else _container(name, ())


def order(name: Name) -> Fit:
    nouns = (*ORDERS, *OTHER_ORDERS)
    if name.has("parent", "original", "previous", "sort", *LINES) or (
        name.head in OTHER_ORDERS and not name.key
    ):
        return None
    fit = _identifies(name, ORDERS, OTHER_ORDERS)
    return fit and (fit[0], not name.key, nouns.index(name.head), *fit[2:])


def time(name: Name) -> Fit:
    kinds = (*CLOCK_WORDS, *DAY_WORDS)
    if not name.has(*kinds) or not name.only(*kinds, *OCCASIONS, *LATER_OCCASIONS, *ZONE_WORDS, *FILLERS):
        return None
    if name.has(*LATER_OCCASIONS):
        return 3, min(LATER_OCCASIONS.index(word) for word in name.words if word in LATER_OCCASIONS)
    occasions = [OCCASIONS.index(word) for word in name.words if word in OCCASIONS]
    if occasions or name.has("timestamp", "datetime"):
        return 0, min(occasions, default=0), not name.has(*CLOCK_WORDS), len(name.words)
    return 1, not name.has(*DAY_WORDS), len(name.words)


def quantity(name: Name) -> Fit:
    if not name.has(*QUANTITIES) or not name.only(
        *QUANTITIES, *DETAILS, *PRODUCTS, "items", "uom", "net", "of"
    ):
        return None
    return name.has("units"), len(name.words)


def title(name: Name) -> Fit:
    if name.head not in TITLES or name.key not in ("", "sku") or name.strangers(*PRODUCTS, *BUNDLES):
        return None
    specific = name.has(*PRODUCTS, *BUNDLES, "sku")
    if name.qualifiers and not (specific or name.has(*LINES)):  # `billing name`
        return None
    return name.head in TITLES[3:], not (specific or name.head in TITLES[:2]), TITLES.index(name.head)


def _feature(heads: tuple[str, ...], *qualifiers: str) -> Callable[[Name], Fit]:
    def fit(name: Name) -> Fit:
        usable = name.head in heads and not name.strangers(*PRODUCTS, *BUNDLES, *qualifiers)
        return (
            (bool(name.key), heads.index(name.head), not name.has("unit"), len(name.words))
            if usable
            else None
        )

    return fit


FITS: dict[str, Callable[[Name], Fit]] = {
    "user": user,
    "bundle": bundle,
    "item": item,
    "order": order,
    "time": time,
    "quantity": quantity,
    "parent": parent,
    "title": title,
    "category": _feature(vocabulary("category categories department genre genres"), "main", "primary"),
    "price": _feature(("price",), "unit", "variant", "regular", "selling", "retail", "net"),
    "cost": _feature(("cost",), "unit", "variant", "standard"),
}
