import pytest


@pytest.fixture(params=["whole", "partitioned"])
def save_table(request, tmp_path, monkeypatch):
    """Saves a frame as a file that the commands read whole, or as one that they must read in partitions."""

    def save(frame):
        if request.param == "whole":
            frame.to_csv(tmp_path / "table.csv", index=False)
            return tmp_path / "table.csv"
        frame.to_parquet(tmp_path / "table.parquet", index=False)
        monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", len(frame) // 2)
        monkeypatch.setattr("icf.io.readers.ParquetTable.read", lambda _: pytest.fail("The table was read whole."))
        return tmp_path / "table.parquet"

    return save
