import numpy as np

from helpers import make_long_frame, make_seasonal_series
from icf.io.datasets import read_dataset


def test_long_and_list_layouts_give_equal_panels(tmp_path):
    series = [values[: 40 + 5 * index] for index, values in enumerate(make_seasonal_series(3))]
    series[1][7] = np.nan
    table = make_long_frame(series)
    table.assign(price=1.0).to_parquet(tmp_path / "long.parquet")
    table.groupby("item_id").agg(list).reset_index().to_parquet(tmp_path / "lists.parquet")
    long, lists = (
        read_dataset(tmp_path, {"name": name, "freq": "MS", "horizon": 6, "seasonality": 12}).panel
        for name in ("long", "lists")
    )
    np.testing.assert_array_equal(long.values, np.concatenate(series))
    np.testing.assert_array_equal([long.lengths, long.ends], [lists.lengths, lists.ends])
