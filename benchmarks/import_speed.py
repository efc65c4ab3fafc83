"""`import` on generated order lines, beside DuckDB loading the same file into a table and doing no more."""

import shutil
import sys

import duckdb

from benchmarks.support import BUNDLEREC, timed_process

# For 50 million lines: 2 million customers, a million items and 200,000 bundles, with skewed popularity.
ORDERS = """
    SELECT 'O' || n // 3 AS order_id, 'C' || hash(n // 3) % ({lines} // 25) AS customer_id,
        if(n % 5 = 0, 'K' || floor(skewed * {lines} / 250)::INT,
            'P' || floor(skewed * {lines} / 50)::INT) AS sku,
        if(hash(n, 1) % 100 = 0, -1, 1) AS quantity,
        TIMESTAMP '2025-01-01' + to_seconds((n // 3 * 9e7 / {lines})::INT) AS order_date
    FROM (SELECT n, (hash(n, 0) / 2 ** 64) ** 2.5 AS skewed FROM range({lines}) t(n))
"""
CATALOGUE = (
    "SELECT 'K' || n // 5 AS bundle, 'P' || hash(n) % ({lines} // 50) AS item FROM range({lines} // 50) t(n)"
)
LOADING = """
import duckdb, sys
duckdb.connect(sys.argv[2]).execute("CREATE TABLE t AS FROM read_csv(?)", [sys.argv[1]])
"""


def importing(options, targets):
    folder = options.folder / "import"
    for lines in (50_000, 5_000_000, 50_000_000):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, query in {"orders": ORDERS, "bundle_item": CATALOGUE}.items():
            duckdb.sql(query.format(lines=lines)).write_csv(str(folder / f"{name}.csv"))
        files = [f"{name}={folder / name}.csv" for name in ("orders", "bundle_item")]
        seconds, peak = timed_process([*BUNDLEREC, "import", *files, f"out={folder / 'data'}"])
        loading, _ = timed_process([sys.executable, "-c", LOADING, folder / "orders.csv", folder / "loaded"])
        print(
            f"{lines:,} lines: {seconds:.1f} s, {peak:,.0f} MB, {seconds / loading:.1f} times the loading",
            flush=True,
        )
    shutil.rmtree(folder)
    targets.check("MB for 50 million lines", peak, at_most=4000)
