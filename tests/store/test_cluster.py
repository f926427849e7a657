"""Tiled merges with a real Dask scheduler and worker processes, on the loopback interface."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import dask
import pytest
from distributed import Client, LocalCluster

import laneweave as lw
from laneweave.runtime import workers
from laneweave.runtime.workers import MAX_THREADED_JOBS, WorkerPool


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    drives = lw.simulate(lw.generate_town(5, size_m=300), drives=8, seed=5, pose_error_m=0.6, rate_hz=2).drives
    return lw.write_drives(drives, tmp_path_factory.mktemp("logs") / "log.jsonl")[0]


@pytest.fixture(scope="module")
def local_map_bytes(log):
    """Merged by a script without a main guard, with enough tiles to start worker processes."""
    script = log.with_name("script.py")
    script.write_text(
        "import sys, laneweave\nlaneweave.merge_files(sys.argv[1], sys.argv[2], tile_m=64)\nprint('once')"
    )
    map_path = log.with_name("local.json")
    result = subprocess.run([sys.executable, script, log, map_path], check=True, capture_output=True)
    assert result.stdout.split() == [b"once"]
    return map_path.read_bytes()


def test_cluster_writes_the_same_bytes_even_if_a_worker_is_killed(log, local_map_bytes, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "scratch")}
    map_path = tmp_path / "map.json"
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        worker_pid = min(client.run(os.getpid).values())
        tile_counts = []

        def kill_worker_during_merge(items, description, total):
            for index, item in enumerate(items):
                if description == "Merging tiles" and index == 3:
                    os.kill(worker_pid, signal.SIGKILL)
                    tile_counts.append(total)
                yield item

        lw.merge_files(log, map_path, tile_m=64, scheduler=cluster.scheduler_address, progress=kill_worker_during_merge)
        assert tile_counts[0] > MAX_THREADED_JOBS
        assert any(client.run(lambda: "laneweave.store.tile_merge" in sys.modules).values())
    assert map_path.read_bytes() == local_map_bytes


def test_merge_reports_an_invalid_scheduler_address(log, run, tmp_path):
    status, _, stderr = run("merge", log, "-o", tmp_path / "map.json", "--scheduler", "nonsense://")
    assert status == 1
    assert "cannot reach the Dask scheduler" in stderr
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and one worker, in this process."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "scratch")}
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", scheduler_kwargs={"allowed_failures": 0}, **options
    ) as cluster:
        yield cluster
        # Closing would otherwise try for 30 s to reach a scheduler that a test has stopped.
        with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
            cluster.close()


def run_jobs_and_fail(cluster, fail):
    """Call ``fail`` while a job is running."""

    def generate_jobs():
        yield 1.0
        while not any(worker.processing for worker in cluster.scheduler.workers.values()):
            time.sleep(0.01)
        fail()

    with WorkerPool(cluster.scheduler_address) as pool:
        list(pool.map_jobs(time.sleep, generate_jobs(), 1))


def test_job_whose_workers_die_gives_a_message(cluster):
    (address,) = cluster.scheduler.workers
    with pytest.raises(lw.InputError, match="every Dask worker that ran one job died"):
        run_jobs_and_fail(cluster, lambda: cluster.sync(cluster.scheduler.remove_worker, address, stimulus_id="test"))


def test_losing_the_last_worker_gives_a_message(cluster, monkeypatch):
    monkeypatch.setattr(workers, "WORKER_TIMEOUT_S", 0.2)
    monkeypatch.setattr(workers, "POLL_INTERVAL_S", 0.05)
    (address,) = cluster.scheduler.workers
    remove_worker = partial(cluster.sync, cluster.scheduler.remove_worker, address, expected=True, stimulus_id="test")
    with pytest.raises(lw.InputError, match="has no workers"):
        run_jobs_and_fail(cluster, remove_worker)


def test_losing_the_scheduler_gives_a_message(cluster):
    with pytest.raises(lw.InputError, match="lost the connection to the Dask scheduler"):
        run_jobs_and_fail(cluster, lambda: cluster.sync(cluster.scheduler.close))
