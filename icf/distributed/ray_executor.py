"""Running the partitions of a large table on Ray Data. It needs the `ray` extra."""

import logging
import math
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import torch

from icf.core.notes import emit_note

LOCAL = "local"  # Ray's address for a new cluster on this machine


def import_ray(address: str) -> ModuleType:
    """Ray reads these variables on import."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        # Despite its name, this keeps Ray on the loopback address on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError:
        problem = "Ray is not installed. In"
        if sys.version_info >= (3, 15):
            problem = "Ray has no build for Python 3.15 or later. With Python 3.14, in"
        raise ValueError(
            f'{problem} a clone of icf, run: pip install ".[ray]". Or leave out --ray-workers and --ray-address: '
            "a large Parquet table is also processed in partitions without Ray."
        ) from None
    return ray


def disable_metadata_lookup() -> AbstractContextManager[object]:
    """Keep `ray.init` from starting its API server. This is the only use of a private part of Ray.

    Without a dashboard that server only collects usage statistics. Even when those are disabled it queries the cloud
    providers' metadata endpoints, and no public option prevents that.
    """
    return patch("ray._private.node.Node.start_api_server")


@contextmanager
def connect_to_ray(address: str, worker_count: int) -> Iterator[ModuleType]:
    """A connection that the caller's process already has is used, and left open."""
    ray = import_ray(address)
    if ray.is_initialized():
        yield ray
        return
    cpu_count = max(worker_count, torch.get_num_threads()) if address == LOCAL else None
    with disable_metadata_lookup():
        ray.init(
            address, num_cpus=cpu_count, include_dashboard=False, logging_level=logging.WARNING, log_to_driver=False
        )
    try:
        yield ray
    finally:
        ray.shutdown()


class Worker:
    """A Ray actor. Notes and input errors are returned with each result, so that they reach the user and not a log."""

    def __init__(self, load_state: Callable[[], Any], task: Callable[[Any, Any], Any], thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        self.load_state, self.task, self.state = load_state, task, None

    def __call__(self, batch: pa.Table) -> pa.Table:
        notes, result, error_message = [], None, None
        warnings.showwarning = lambda message, *_, **__: notes.append(str(message))
        try:
            self.state = self.state or self.load_state()
            result = self.task(self.state, _deserialize(batch))
        except ValueError as error:
            error_message = str(error)
        return _serialize((result, notes, error_message))


@dataclass(frozen=True)
class RayExecutor[State]:
    """Maps a task over partitions, in order. Ray reruns the partitions of a worker that dies."""

    load_state: Callable[[], State]  # called once in each worker
    worker_count: int
    address: str = LOCAL

    def __call__(self, task: Callable[[State, Any], Any], partitions: Iterator[Any]) -> Iterator[Any]:
        with connect_to_ray(self.address, self.worker_count) as ray:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            cpus, gpus = allocate_resources(nodes, self.worker_count, ray.available_resources().get("CPU", 0))
            dataset = ray.data.from_arrow_refs([ray.put(_serialize(partition)) for partition in partitions])
            dataset.context.execution_options.preserve_order = True
            dataset.context.enable_progress_bars = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            results = dataset.map_batches(
                Worker,
                fn_constructor_args=(self.load_state, task, cpus),
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=self.worker_count),
                num_cpus=cpus,
                num_gpus=gpus,
            )
            for batch in results.iter_batches(batch_size=1, batch_format="pyarrow"):
                result, notes, error_message = _deserialize(batch)
                for note in notes:
                    emit_note(note)
                if error_message:
                    raise ValueError(error_message)
                yield result


def allocate_resources(nodes: Sequence[dict[str, float]], worker_count: int, free_cpus: float) -> tuple[int, float]:
    """The most CPUs and GPUs that each worker can request while all workers can still be scheduled."""
    gpu_count = int(sum(node.get("GPU", 0) for node in nodes))
    workers_per_gpu = math.ceil(worker_count / gpu_count) if gpu_count else 0

    def count_slots(cpus: int) -> float:
        return sum(
            min(node.get("CPU", 0) // cpus, node.get("GPU", 0) * workers_per_gpu if gpu_count else worker_count)
            for node in nodes
        )

    if gpu_count and count_slots(1) < worker_count:  # the GPU nodes have too few CPUs for all workers
        return allocate_resources([{"CPU": node.get("CPU", 0)} for node in nodes], worker_count, free_cpus)
    candidates = range(int(free_cpus // worker_count), 1, -1)
    cpus = next((count for count in candidates if count_slots(count) >= worker_count), 1)
    return cpus, math.floor(1000 / workers_per_gpu) / 1000 if gpu_count else 0


def _serialize(value: Any) -> pa.Table:
    """As one row, so that Ray never splits a partition between workers."""
    return pa.table({"pickle": pa.array([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)], pa.large_binary())})


def _deserialize(row: pa.Table) -> Any:
    """Only the output of `_serialize` is unpickled, never a user's file."""
    return pickle.loads(row["pickle"][0].as_buffer())
