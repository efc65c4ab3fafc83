"""Which column fills which role."""

import pandas as pd
import pytest

from bundlerec import UserError
from bundlerec.importing.columns import Columns
from bundlerec.importing.request import ImportRequest
from tests.support import imported, pairs_of

# Each header, in which `role=` marks the columns that have a role. The others must get none.
HEADERS = [
    (
        "orders",
        "order=order-id,order-item-id,time=purchase-date,payments-date,user=buyer-email,item=sku,ship-state",
    ),
    (
        "orders",
        "Email (Shipping),user=Email (Billing),order=Order Number,item=SKU,Item #,quantity=Quantity (- Net)",
    ),
    ("orders", "user=household_id,store_id,order=basket_id,item=product_id,time=transaction_timestamp"),
    ("user_item", "user=user_id:token,item=item_id:token,rating:float,time=timestamp:float"),
    ("orders", "time=t_dat,user=customer_id,item=article_id,price=price,sales_channel_id"),
    (
        "orders",
        "order=id_order,user=id_customer,item=id_product,time=date_add,date_upd,quantity=product_quantity",
    ),
    (
        "orders",
        "user=CustomerKey,customer_group_id,item=ProductKey,category=ProductCategoryID,order=SalesOrderNumber",
    ),
    ("orders", "user=CUSTOMERID,item=STOCKCODE,order=INVOICENO,time=INVOICEDATE,title=Description"),
    ("orders", "user=Customer E-mail,seller_email,item=seller-sku,quantity=qty_ordered,qty_refunded"),
    ("orders", "user=cust_no,staff_user_id,item=UPC,is_bundle,attribute_set_id,parent_item_id,new customer"),
    (
        "orders",
        "user=shopify_customer_id,item=line_item_sku,line_item_id,parent=bundle_sku,Billing Name,name",
    ),
    ("orders", "user=client,item=product,customer_created_at,time=created_at,updated_at,product_type"),
    ("bundle_item", "bundle=SKU,item=Component"),
    ("bundle_item", "bundle=parent_product_id,item=child_product_id,qty"),
    ("bundle_item", "bundle=Kit Code,item=Part Number"),
    ("bundle_item", "bundle=pack_id,pack name,item=items,number of items"),
    ("bundle_item", "ID,bundle=SKU,Name,Parent,item=Grouped products"),
    ("items", "item=id,title=name,description"),
]


@pytest.mark.parametrize(("table", "marked"), HEADERS)
def test_columns_are_found_by_their_words(table, marked):
    cells = [cell.rpartition("=") for cell in marked.split(",")]
    found = Columns(table, [name for *_, name in cells], ImportRequest()).checked("file")
    assert found == {role: place for place, (role, *_) in enumerate(cells) if role}


ORDERS = pd.DataFrame(
    [(f"u{n % 9}", f"K{n % 4}", f"x{n}", f"2026-01-{n + 1:02d}") for n in range(30)],
    columns=["customer", "code", "sku", "date"],
)
KITS = pd.DataFrame([(f"K{n}", f"i{n}") for n in range(4)], columns=["code", "thing"])
NAMED = {
    "orders.item_column": "code",
    "bundle_item.bundle_column": "code",
    "bundle_item.item_column": "thing",
}


def test_column_settings_differ_by_table_and_can_say_none():
    shop = imported(orders=ORDERS, bundle_item=KITS, **NAMED)
    assert shop.split.by == "time" and pairs_of(shop, "bundle_item") == set(KITS.itertuples(False, None))
    assert imported(orders=ORDERS, bundle_item=KITS, **NAMED, time_column="none").split.by == "random"


def test_one_column_never_fills_two_roles():
    with pytest.raises(UserError, match="'code' cannot be both"):
        imported(orders=ORDERS, bundle_item=KITS, item_column="code", bundle_column="code")


def test_an_hour_beside_a_day_that_is_not_recognised_is_not_taken_for_the_time():
    orders = ORDERS.drop(columns=["date", "sku"]).assign(DAY=range(30), TRANS_TIME=1630)
    with pytest.raises(UserError, match="'DAY' seems to hold dates"):
        imported(orders=orders, bundle_item=KITS, **NAMED)
