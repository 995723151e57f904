import sys
import warnings
from importlib.util import find_spec
from unittest.mock import MagicMock

import pandas as pd
import psutil
import pytest
import torch

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.distributed import ray_executor

needs_ray = pytest.mark.skipif(
    sys.version_info >= (3, 15) and not find_spec("ray"), reason="Ray has no build for Python 3.15"
)


@pytest.fixture(scope="module")
def api_server():
    """A mock for the function that starts Ray's API server, so that no test can reach a metadata endpoint."""
    ray_executor.import_ray(ray_executor.LOCAL)
    with pytest.MonkeyPatch.context() as patch:
        mock = MagicMock(return_value=(None, None))
        patch.setattr("ray._private.services.start_api_server", mock)
        yield mock


@pytest.fixture(scope="module")
def cluster(api_server):
    api_server.reset_mock()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 2)
        with ray_executor.connect_to_ray(ray_executor.LOCAL, worker_count=1) as ray:
            patch.undo()
            yield ray


@pytest.mark.parametrize(
    ("nodes", "worker_count", "expected"),
    [
        ([{"CPU": 16}], 2, (8, 0)),
        ([{"CPU": 8}] * 3, 4, (4, 0)),  # six each would leave the fourth worker without a node
        ([{"CPU": 0}], 40, (1, 0)),  # a cluster that has yet to scale up
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}], 4, (4, 1)),
        ([{"CPU": 12, "GPU": 2}], 6, (2, 0.333)),
        ([{"CPU": 64}, {"CPU": 4, "GPU": 1}], 32, (2, 0)),
    ],
)
def test_workers_share_the_cpus_and_gpus(nodes, worker_count, expected):
    assert ray_executor.allocate_resources(nodes, worker_count, sum(node["CPU"] for node in nodes)) == expected


@pytest.mark.parametrize(("version", "message"), [((3, 14), "not installed"), ((3, 15), "With Python 3.14")])
def test_missing_ray_is_explained(monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.raises(ValueError, match=rf"{message}.*pip install"):
        ray_executor.import_ray(ray_executor.LOCAL)


@needs_ray
def test_disable_metadata_lookup_skips_the_api_server(api_server):
    from ray._private.node import Node

    node = MagicMock(**{"get_log_file_names.return_value": (None, None)})
    with ray_executor.disable_metadata_lookup():
        Node.start_api_server(node, include_dashboard=False, raise_on_failure=False)
    api_server.assert_not_called()
    Node.start_api_server(node, include_dashboard=False, raise_on_failure=False)
    api_server.assert_called_once()


@needs_ray
def test_local_cluster_is_on_loopback_without_an_api_server(cluster, api_server):
    api_server.assert_not_called()
    assert [node["NodeManagerAddress"] for node in cluster.nodes()] == ["127.0.0.1"]


@needs_ray
def test_killed_worker_is_replaced_and_notes_and_errors_are_forwarded(cluster, tmp_path):
    marker = tmp_path / "killed"

    def scale_number(factor, number):
        import torch

        if number == 2 and not marker.exists():
            marker.touch()
            psutil.Process().kill()
        warnings.warn(f"{torch.get_num_threads()} threads", stacklevel=1)
        if number == 4:
            raise ValueError("Bad partition.")
        return factor * number

    results = ray_executor.RayExecutor(lambda: 10, worker_count=1)(scale_number, iter(range(5)))
    with pytest.warns(UserWarning, match="2 threads"):
        assert [next(results) for _ in range(4)] == [0, 10, 20, 30]
    with pytest.raises(ValueError, match=r"^Bad partition\.$"):
        next(results)
    assert marker.exists()


@needs_ray
def test_forecast_command_gives_the_same_results_on_ray(cluster, icf, tmp_path, monkeypatch):
    def run_forecast(*ray_arguments):
        arguments = "--availability in_stock --discontinued s7 --by total --over lead_time"
        arguments += " --totals-output totals.csv --lead-time-output lead.csv"
        series = icf("forecast", "sales.parquet", "-H", 4, *arguments.split(), *ray_arguments).frame()
        return series, pd.read_csv("totals.csv"), pd.read_csv("lead.csv")

    monkeypatch.chdir(tmp_path)
    frame = make_long_frame(make_seasonal_series(8, 30))
    frame.assign(in_stock=frame.index % 7 > 0, lead_time=2).to_parquet("sales.parquet")
    monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", 150)
    monkeypatch.setattr("icf.cli.inputs.RAY_PARTITION_DIVISOR", 1)
    for actual, expected in zip(run_forecast("--ray-workers", 1), run_forecast(), strict=True):
        assert_same_forecast(actual, expected)
