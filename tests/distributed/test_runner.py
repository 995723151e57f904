import resource

import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.core.options import ForecastOptions, OutputOptions, ReadOptions
from icf.distributed.runner import RequestReader, create_local_executor, partition_table
from icf.io.readers import ParquetTable
from icf.pipeline.forecast import format_forecast, run_forecast

HORIZON = 4


def forecast_partitions(forecaster, path, **arguments):
    def forecast_partition(forecaster, table, request):
        distribution = run_forecast(forecaster.predictor, request).forecast
        return table.build_forecast_frame(format_forecast(distribution, request, OutputOptions()))

    reader = RequestReader(HORIZON, ReadOptions.from_arguments(arguments), ForecastOptions.from_arguments(arguments))
    with partition_table(ParquetTable(path), reader, partition_rows=300, seed=0) as table:
        return list(table.map(forecast_partition, create_local_executor(forecaster)))


def concatenate_by_id(frames):
    return pd.concat(frames).sort_values("item_id", kind="stable", ignore_index=True)


@pytest.mark.parametrize(
    "options", [{}, {"examples": None}, {"group_column": "region"}, {"examples": make_long_frame()}]
)
def test_partitions_match_the_whole_table(tiny_forecaster, tmp_path, monkeypatch, options):
    monkeypatch.setattr("icf.pipeline.catalog.MAX_POOL_SERIES", 12)
    frame = make_long_frame(make_seasonal_series(40, 30), names=list(range(40))).sample(frac=1, random_state=0)
    if "group_column" in options:
        frame = frame.assign(region=frame["item_id"] % 3)
    frame.to_parquet(tmp_path / "in.parquet", row_group_size=100)
    frames = forecast_partitions(tiny_forecaster, tmp_path / "in.parquet", **options)
    assert len(frames) == 5
    assert_same_forecast(concatenate_by_id(frames), tiny_forecaster.predict_df(frame, HORIZON, **options))


def test_partitions_share_their_bins_and_last_date(tiny_forecaster, tmp_path):
    starts = pd.date_range("2024-01-01", periods=8, freq="5D")
    frame = pd.concat(
        [make_long_frame(make_seasonal_series(1, 150, 7), "D", start, [f"s{start:%j}"]) for start in starts]
    )
    options = {"freq": "2W", "aggregate": "sum", "missing": "zero"}
    frame.set_index("timestamp").rename_axis(None).to_parquet(tmp_path / "in.parquet")
    actual = concatenate_by_id(forecast_partitions(tiny_forecaster, tmp_path / "in.parquet", **options))
    assert_same_forecast(actual, tiny_forecaster.predict_df(frame, HORIZON, **options))
    assert actual["timestamp"].nunique() == HORIZON


@pytest.mark.parametrize("id_type", [pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_ids_of_any_arrow_type(tiny_forecaster, tmp_path, id_type):
    frame = make_long_frame(make_seasonal_series(12, 30))
    table = pa.Table.from_pandas(frame)
    pq.write_table(table.set_column(0, "item_id", table["item_id"].cast(id_type)), tmp_path / "in.parquet")
    assert_same_forecast(
        concatenate_by_id(forecast_partitions(tiny_forecaster, tmp_path / "in.parquet")),
        tiny_forecaster.predict_df(frame, HORIZON),
    )


def test_like_that_applies_to_no_series_is_refused(tiny_forecaster, tmp_path):
    make_long_frame(make_seasonal_series(12, 30)).to_parquet(tmp_path / "in.parquet")
    with pytest.raises(ValueError, match="like applies to no series"):
        forecast_partitions(tiny_forecaster, tmp_path / "in.parquet", like=["s0"])


def test_more_partitions_than_file_descriptors(tmp_path, monkeypatch):
    make_long_frame(make_seasonal_series(100, 4)).to_parquet(tmp_path / "in.parquet")
    monkeypatch.setattr("icf.distributed.spill.MAX_BYTES_IN_MEMORY", 1)
    reader = RequestReader(HORIZON, ReadOptions(), ForecastOptions())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        with partition_table(ParquetTable(tmp_path / "in.parquet"), reader, partition_rows=8, seed=0) as table:
            assert [len(partition.rows) for partition in table.store] == [4] * 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
