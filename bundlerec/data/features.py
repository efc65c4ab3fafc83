"""What is known of each item or bundle besides its sales."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Features(NamedTuple):
    """One value for each product, as of a time. Unknown text is null, and an unknown number NaN."""

    titles: pa.Array
    categories: pa.Array
    prices: np.ndarray
    costs: np.ndarray


class StoredFeatures(NamedTuple):
    """For N products. A table of products holds at all times, and order lines from when they were written.

    Attributes:
        text: The columns "title" and "category", from the first period in which a product has them, and
            "period": that of training (0), validation (1) or test (2).
        numbers: [3, 2, N]: for each of those periods, the price and the cost by its end.
    """

    text: pa.Table
    numbers: np.ndarray

    def as_of(self, period: int, count: int | None = None) -> Features:
        """By the end of that period.

        With `count`, for training on the first products: no later text either.
        """
        text = self.text[:count]
        early = pc.less_equal(text["period"], 2 if count is None else period)
        titles, categories = (
            pc.if_else(early, text[name], None).combine_chunks() for name in ("title", "category")
        )
        return Features(titles, categories, *self.numbers[period, :, :count])
