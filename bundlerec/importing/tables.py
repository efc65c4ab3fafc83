"""A table that a verb takes, such as carts, read as `import` reads its own."""

import os
import re
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from bundlerec.errors import UserError
from bundlerec.importing.request import FORMS, ImportRequest


def read_table(table: str, source: Any) -> pa.Table:
    """One text column for each role of the table's form, from a file or a DataFrame, in its own order."""
    from bundlerec.importing.database import Database, identifier  # DuckDB is slow to import
    from bundlerec.importing.reading import Reader

    if not isinstance(source, str | os.PathLike) and not hasattr(source, "columns"):
        raise UserError(f"{table}= takes a file or a DataFrame")
    with tempfile.TemporaryDirectory() as scratch, closing(Database(Path(scratch))) as database:
        try:
            Reader(database, ImportRequest()).read(table, source)
        except UserError as error:  # whose remedies are settings of `import`
            cause = re.sub(r"[.:] (Give it a header|save it as).*", "", str(error)).replace(
                "no order column", "no cart column"
            )
            columns = ",".join(FORMS[table].required).replace("order", "cart")
            raise UserError(f"{cause}. Give a table in UTF-8 with the header {columns}") from None
        # An apostrophe is how a written table keeps an id from being run as a formula.
        cells = (
            rf"regexp_replace({role}_, '^''([=+@-])', '\1') {identifier(role)}" for role in FORMS[table].roles
        )
        return database.connection.sql(
            f"SELECT {', '.join(cells)} FROM {table} ORDER BY rowid"
        ).to_arrow_table()
