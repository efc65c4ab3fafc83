"""Order lines that are no products: shipping, fees, discounts, tax and adjustments."""

import re

from bundlerec.importing.database import Database, literal, one_of
from bundlerec.importing.request import ImportRequest
from bundlerec.importing.words import vocabulary, words

# No product is called by one of these, even with another word before it.
CHARGES = vocabulary(
    "postage freight fee fees charges surcharge commission discount discounts coupon adjustment gratuity "
    "rounding versand versandkosten livraison rabatt subtotal"
)
# These are charges only among the words of these lists: a felt tip and a baby carriage are products.
PLAIN_CHARGES = vocabulary("shipping delivery carriage handling charge voucher promo donation debt insurance")
# And these only alone, or nearly: a post card is a product.
BARE_CHARGES = vocabulary("post ship tax vat gst tip tips manual samples total adjust deposit refund")
BARE_QUALIFIERS = vocabulary("sales order standard std express cost amount")
QUALIFIERS = vocabulary(
    "standard std express expedited priority economy next same day overnight saturday free flat rate ground "
    "local home domestic international intl uk us eu europe first second class st nd and p packing packaging "
    "cost costs price service bank card credit payment processing transaction cod cash on sales order cart "
    "code line gift wrap wrapping protection bad amount off extra additional dhl ups fedex usps dpd "
    "royal mail"
)
NOUNS = frozenset((*CHARGES, *PLAIN_CHARGES, *BARE_CHARGES))
KNOWN = NOUNS | frozenset(QUALIFIERS)


def is_fee(text: str, is_title: bool) -> bool:
    found = words(re.sub(r"\(.*\)", "", text) if is_title else text, KNOWN)
    named = [word for word in found if not word.isdigit()]
    strangers = [word for word in named if word not in KNOWN]
    if not strangers and set(named) & {*CHARGES, *PLAIN_CHARGES}:
        return True
    if not strangers:  # POST-17 and SHIP-2 number a range of products
        bare = set(named) & set(BARE_CHARGES) and set(named) <= {*BARE_CHARGES, *BARE_QUALIFIERS}
        return bool(bare) and (is_title or len(named) > 1 or len(found) == 1)
    if not is_title and named[0] in (*CHARGES, "shipping"):
        return True
    return len(strangers) == 1 and (named[-1] in CHARGES or named[-2:] == ["gift", "voucher"])


def leave_out_fees(database: Database, request: ImportRequest) -> None:
    """By a SKU or its commonest title. What the catalogue lists is a product, unless the user says not."""
    fees = list(request.fees)
    if request.usual_fees:
        pattern = literal(f"(?i){'|'.join(sorted(NOUNS))}")
        listed = (
            "SELECT unnest([bundle_, item_]) AS id FROM bundle_item"
            if "bundle_item" in database.roles
            else "SELECT '' AS id"
        )
        suspects = database.rows(
            f"""SELECT id, title FROM product_seen LEFT JOIN item_titles USING (id)
            WHERE (regexp_matches(id, {pattern}) OR regexp_matches(title, {pattern}))
            AND NOT EXISTS (FROM ({listed}) listed WHERE listed.id = product_seen.id)"""
        )
        for sku, title in suspects:
            # A SKU such as POST or TIP yields to a title that names a product.
            by_sku = is_fee(sku, False) and not (title and set(words(sku, KNOWN)) <= set(BARE_CHARGES))
            if by_sku or (title and is_fee(title, True)):
                fees.append(sku)
    if fees:
        database.leave_out("not products", "sku", f"sku IN {one_of(fees)}")
