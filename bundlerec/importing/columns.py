"""Finding the columns of a table by their usual names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bundlerec.errors import UserError

# For each role, its names in falling order of trust, as `plain` spells them.
USUAL_NAMES = {
    "user": (
        "userid customerid clientid buyerid shopperid memberid customerno customernumber",
        "user customer client buyer shopper member accountid visitorid",
        "email customeremail useremail",
    ),
    "bundle": ("bundleid bundlesku kitid kitsku setid parentsku parentid", "bundle kit set parent"),
    "item": (
        "sku itemsku productsku lineitemsku variantsku componentsku childsku",
        "itemid productid articleid componentid stockcode itemcode productcode asin",
        "item product article component",
    ),
    "order": (
        "orderid orderno ordernumber invoiceid invoiceno invoicenumber transactionid basketid",
        "order invoice transaction basket receipt",
    ),
    "time": (
        "timestamp datetime ordertime ordertimestamp orderedat purchasedat purchasetime eventtime",
        "orderdate purchasedate invoicedate transactiondate saledate createdat",
        "date",
        "time ts",
    ),
    "quantity": ("quantity qty lineitemquantity", "units"),
    "parent": ("parentsku bundlesku kitsku", "parentid bundleid kitid", "parent bundle kit"),
    "title": (
        "title titles itemtitle producttitle itemname productname lineitemname bundletitle bundlename",
        "name description",
    ),
}


class Form(NamedTuple):
    """The columns that one kind of table must have, and those that it may."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    more_names: Mapping[str, str] = {}  # trusted least


EVENT = ("order", "time", "quantity")
FORMS = {
    "orders": Form(("user", "item"), (*EVENT, "parent", "title"), {"order": "name"}),
    "user_bundle": Form(("user", "bundle"), EVENT, {"bundle": "sku"}),
    "user_item": Form(("user", "item"), EVENT),
    "bundle_item": Form(("bundle", "item")),
    "items": Form(("item", "title"), (), {"item": "id"}),
    "bundles": Form(("bundle", "title"), (), {"bundle": "id sku", "title": "intent"}),
}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def candidates(table: str, header: Sequence[str], named: Mapping[str, str]) -> dict[str, list[int]]:
    """For each role found, the places of the columns that fit it best. `named` are the user's choices."""
    form, names, found = FORMS[table], [plain(name) for name in header], {}
    chosen = set(map(plain, named.values()))
    for role in (*form.required, *form.optional):
        tiers = [*USUAL_NAMES[role], form.more_names.get(role, "")]
        if (table, role) == ("orders", "title"):  # there a bare "name" is an order's or a customer's
            tiers = tiers[:1]
        wanted = [
            {plain(named[role])} if role in named else set(),
            *(set(tier.split()) - chosen for tier in tiers),
        ]
        for tier in wanted:
            if places := [place for place, name in enumerate(names) if name in tier]:
                found[role] = places
                break
    return found


def find_columns(table: str, source: str, header: Sequence[str], named: Mapping[str, str]) -> dict[str, int]:
    found = candidates(table, header, named)
    for role in FORMS[table].required:
        if role not in found:
            seen = ", ".join(repr(name[:40]) for name in header[:20])
            raise UserError(
                f"{source} has no {role} column; its columns are {seen or 'none'}. "
                f"Give it a header row, or name the column with {role}_column="
            )
    for role, places in found.items():
        if len(places) > 1:
            both = " and ".join(repr(header[place]) for place in places[:2])
            raise UserError(
                f"{source} has two {role} columns, {both}: choose with {role}_column=, or rename one"
            )
    return {role: places[0] for role, places in found.items()}
