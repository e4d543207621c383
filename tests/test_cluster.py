"""Capture, generation, attribution, analysis and folds on real Dask processes, over TCP on the loopback address."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from distributed import Client
from helpers import read_jsonl, samples, snapshot, wait_for, workbench, write_jsonl
from polars.testing import assert_frame_equal
from recipes import row, write_recipe

from analysis_lib.chains import encoding
from analysis_lib.core import runs
from analysis_lib.core.errors import InputError, RunFailed
from analysis_lib.core.hashing import sha256_file
from analysis_lib.core.manifest import read_manifest
from analysis_lib.core.system import cluster_worker as cluster_tasks
from analysis_lib.core.system.cluster import Cluster, open_cluster
from analysis_lib.core.system.cluster_worker import Needs, software
from analysis_lib.folds import blocks
from analysis_lib.folds.build import build
from analysis_lib.generation.pipeline import generate
from analysis_lib.models import run_identity
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing import gathering, joining, shards, specialists
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.attributing import attribute
from analysis_lib.routing.capture import capture
from analysis_lib.routing.causal.settings import Setting, setting_bytes
from analysis_lib.routing.engine import cluster_capture, preflight
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.stats import cluster_counts
from analysis_lib.routing.store import RoutingStore
from analysis_lib.routing.usage import expert_usage
from analysis_lib.runner.verifying import verify_run

pytestmark = pytest.mark.slow
DASK, LOOPBACK = (
    Path(sys.executable).with_name("dask"),
    ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
)


@contextmanager
def running(*command, **options):
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def scheduler_file(tmp_path_factory):
    """A scheduler and two workers, started as on a cluster, in a folder of their own."""
    path = (folder := tmp_path_factory.mktemp("cluster")) / "scheduler.json"
    sizes = ["--nworkers", 2, "--nthreads", 1, "--memory-limit", 0]
    with running(DASK, "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", path, cwd=folder):
        wait_for(lambda: path.exists() and path.read_text().endswith("}"))
        with running(DASK, "worker", *LOOPBACK, *sizes, "--scheduler-file", path, cwd=folder):
            yield path


@pytest.fixture
def client(scheduler_file):
    with Client(json.loads(scheduler_file.read_text())["address"], set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        yield client


@pytest.fixture(scope="module")
def many(tmp_path_factory, model_dir):
    """Records for forty shards, and their shards from a local run."""
    folder = tmp_path_factory.mktemp("many")
    records = write_jsonl(folder / "records.jsonl", [each | {"idx": at} for at, each in enumerate(samples() * 10)])
    capture(model_dir, records, folder / "run", shard_size=6, device="cpu")
    return records, snapshot(folder / "run/shards")


def committed(folder):
    return len(list(folder.glob("shards/*.safetensors")))


def test_shards_equal_a_local_runs_and_either_extends_the_other(client, model_dir, captured, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    model = os.path.relpath(model_dir)
    for out, schedulers in {"a": (client, None), "b": (None, client)}.items():
        for size, scheduler in zip((20, 24), schedulers, strict=True):
            capture(model, write_jsonl(Path("in.jsonl"), samples(size)), out, shard_size=10, scheduler=scheduler)
        assert snapshot(tmp_path / out / "shards") == snapshot(captured / "shards")
        assert "matches its manifest" in verify_run(tmp_path / out)


def test_a_worker_finishes_a_begun_shard_as_this_process_would(client, model_dir, tmp_path):
    run = partial(capture, model_dir, record=["router_logits", "expert_norms"])
    for name, scheduler in {"here": None, "there": client}.items():
        run(write_jsonl(tmp_path / "in.jsonl", samples(3)), tmp_path / name, device="cpu")
        run(write_jsonl(tmp_path / "in.jsonl", samples(5)), tmp_path / name, scheduler=scheduler)
    assert snapshot(tmp_path / "here/shards") == snapshot(tmp_path / "there/shards")
    assert list(RoutingStore(tmp_path / "there").values())[4].router_logits.shape[1:] == (4, 8)


def test_a_worker_is_killed_in_a_shard(client, model_dir, many, tmp_path):
    workers = client.run(os.getpid)
    with ThreadPoolExecutor() as pool:
        done = pool.submit(capture, model_dir, many[0], tmp_path, shard_size=6, scheduler=client)
        wait_for(lambda: committed(tmp_path) >= 3 and all(client.processing().values()))
        os.kill(min(workers.values()), signal.SIGKILL)
        assert committed(tmp_path) < 40 and done.result()["records"] == 240
    written = re.findall(r"Wrote (\S+), from \S+:(\d+)", (tmp_path / "run.log").read_text())
    assert snapshot(tmp_path / "shards") == many[1] and len(written) == 40
    assert not list(tmp_path.glob(".*-tmp"))
    assert re.search(r"Of the first 200 records:\n(.*\n)*200 records in", (tmp_path / "run.log").read_text())


@pytest.mark.parametrize("resumed_there", [False, True])
def test_the_client_is_killed(client, scheduler_file, model_dir, many, tmp_path, resumed_there):
    program = "import sys; from analysis_lib.routing.capture import capture; "
    program += "capture(*sys.argv[1:4], shard_size=6, scheduler=sys.argv[4])"
    with running(sys.executable, "-c", program, model_dir, many[0], tmp_path, scheduler_file):
        wait_for(lambda: committed(tmp_path) >= 3)
    kept = committed(tmp_path)
    report = capture(model_dir, many[0], tmp_path, shard_size=6, scheduler=client if resumed_there else None)
    assert report["shards_reused"] == kept < 40 and snapshot(tmp_path / "shards") == many[1]
    assert not list(tmp_path.glob(".*-tmp")) and "matches its manifest" in verify_run(tmp_path)


def test_quick_items_share_tasks_and_keep_their_order(client, monkeypatch):
    tasks, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *given, **options: tasks.append(1) or submit(*given, **options))
    with open_cluster(client) as cluster:
        assert list(cluster.map(str, range(500), bundle=16)) == list(map(str, range(500)))
    assert 500 / 16 <= len(tasks) < 100


def test_the_caller_hears_of_a_wait_before_the_slow_result_comes(client, tmp_path):
    def work(number):
        for _ in range(200 * number):
            if not (tmp_path / "heard").exists():
                time.sleep(0.1)
        return (tmp_path / "heard").exists()

    found = []
    with open_cluster(client) as cluster:
        for each in cluster.map(work, [0, 1], when_idle=lambda: found and (tmp_path / "heard").touch()):
            found.append(each)
    assert found == [False, True]


@pytest.mark.parametrize("fails", [False, True])
def test_shards_that_come_at_once_share_a_commit_and_none_is_lost(tmp_path, monkeypatch, fails):
    def made(*_, when_idle, **__):
        for number in range(20):
            (tmp_path / f"{number}.tmp").write_bytes(data := bytes([number]))
            file = {"number": number, "file": f"{number}.tmp", "bytes": 1, "sha256": hashlib.sha256(data).hexdigest()}
            yield file | {
                "tokens_read": 3,
                "worker": "w",
                "versions": {},
                "layout": "",
                "layouts_refused": [],
                "top_k": 2,
            }
            if number == 9:
                when_idle()
                assert committed(tmp_path) == 10
        if fails:
            raise RunFailed("The cluster was lost")

    writes, write = [], runs.write_manifest
    monkeypatch.setattr(runs, "write_manifest", lambda *given: writes.append(1) or write(*given))
    monkeypatch.setattr(cluster_capture, "time", SimpleNamespace(perf_counter=float))
    with pytest.raises(RunFailed) if fails else nullcontext(), runs.open_run(tmp_path, shards.ROUTING_FORMAT) as run:
        cluster_capture.fill_remotely(run, SimpleNamespace(map=made), [], int)
    stored = read_manifest(tmp_path)
    assert len(writes) == 3 and stored.details["tokens_read"] == 60 and len(stored.outputs) == 20
    assert all(sha256_file(tmp_path / name) == digest for name, digest in stored.outputs.items())


def test_an_analysis_equals_a_local_one(client, captured, tmp_path):
    for name, scheduler in {"here": None, "there": client}.items():
        analyse_routing(captured, out=tmp_path / name, group_field="topic", scheduler=scheduler, report=bool(scheduler))
    assert (tmp_path / "there/report.html").exists()
    here, there = (read_analysis(tmp_path / name).tables for name in ("here", "there"))
    assert len(here) > 10 and [name for name in here if not here[name].equals(there[name])] == []


@pytest.mark.parametrize("labels", [{}, {"label_field": "is_correct"}, {"patterns": {"doubt": "sentence:Wait|So"}}])
def test_an_analysis_in_many_parts_reads_no_shard_here_but_to_calibrate(
    client, model_dir, many, tmp_path, monkeypatch, labels
):
    records = [each | {"cot": f"{each['cot']} {each['idx']}"} for each in read_jsonl(many[0])]
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "run", device="cpu")
    given = write_jsonl(tmp_path / "in.jsonl", [*records[::-1], records[0] | {"idx": "stranger"}])
    monkeypatch.setattr(specialists, "calibrate", lambda *_: {})
    analyse = partial(analyse_routing, tmp_path / "run", given, group_field="topic", **labels)
    with pytest.warns(UserWarning, match="stranger"):
        here = analyse(tmp_path / "here")
        monkeypatch.setattr(shards.Shard, "_check", None)
        monkeypatch.setattr(cluster_counts, "_TASK_TOKENS", 9000)
        assert analyse(tmp_path / "there", scheduler=client) == here
    here, there = (read_analysis(tmp_path / name).tables for name in ("here", "there"))
    for name in here:
        assert_frame_equal(here[name], there[name], rel_tol=1e-9)


def test_folds_equal_a_local_builds(client, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 9000)
    states = [" ".join(f"{word}{at % 700}" for word in "vwxyz") + " and" * (at % 3) for at in range(900)]
    rows = [row(f"r{at}", state, label=at % 11 > 0 or 0) for at, state in enumerate(states)]
    recipe = write_recipe(
        tmp_path, {"test/a": rows[:99], "train/a": (rows[99:], {"cap": 500, "preselect_margin": 1.5})}
    )
    (path := tmp_path / "test-a.jsonl").write_text(path.read_text().replace('\n{"id": "r90"', '\n {"id": "r90"'))
    here, there = (
        build(recipe, tmp_path / name, model_dir, scheduler=scheduler)
        for name, scheduler in {"a": None, "b": client}.items()
    )
    assert snapshot(tmp_path / "a", "*.jsonl") == snapshot(tmp_path / "b", "*.jsonl")
    assert here["parts"] == there["parts"] and there["parts"]["train/a"]["near_duplicates"]


def test_the_client_neither_tokenizes_nor_reads_a_shards_tokens(client, model_dir, tmp_path, monkeypatch):
    records = write_jsonl(tmp_path / "in.jsonl", [*samples(11), {"idx": "none", "cot": ""}])
    here = capture(model_dir, records, tmp_path / "here", shard_size=5, device="cpu")
    for module, name in ((encoding, "_read_chain"), (preflight, "sha256_file"), (shards, "load_counts")):
        monkeypatch.setattr(module, name, None)
    there = capture(model_dir, records, tmp_path / "there", shard_size=5, scheduler=client, device="cpu")
    assert there | {"seconds": 0, "tokens_per_second": 0} == here | {"seconds": 0, "tokens_per_second": 0}
    assert (tmp_path / "there/skipped.jsonl").read_text() == (tmp_path / "here/skipped.jsonl").read_text() != ""


def test_workers_get_token_ids_that_the_client_left_in_the_shards(client, captured, tmp_path, monkeypatch):
    expected = expert_usage(joining.label_routing(captured)).top_tokens
    monkeypatch.chdir(captured.parent)  # which is not the workers' folder
    monkeypatch.setattr(gathering, "_HELD_TOKENS", 0)
    assert expert_usage(joining.label_routing(captured.name), scheduler=client).top_tokens.equals(expected)


def test_a_worker_measures_the_agreement_with_float32(client, model_dir, tmp_path):
    here, there = (
        capture(model_dir, out=tmp_path / name, dtype="bfloat16", max_tokens=20, scheduler=scheduler)
        for name, scheduler in {"here": None, "there": client}.items()
    )
    assert there["float32_agreement"] == pytest.approx(here["float32_agreement"], abs=0.02)


@pytest.mark.parametrize("family", ["granitemoe", "jamba"])
def test_workers_write_the_samples_that_this_process_would(client, tokenizer, tmp_path, family, monkeypatch):
    tiny_model(family).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (steering := tmp_path / "steering.json").write_bytes(setting_bytes(Setting({(1, 2): 0.0}), "model"))
    run = partial(generate, tmp_path / "model", samples=2, max_new_tokens=6, batch_size=2, steering=steering)
    run(out=tmp_path / "here", limit=6)
    monkeypatch.setattr(run_identity.RunModel, "loaded", None)
    for limit in (2, 6):
        run(out=tmp_path / "there", limit=limit, scheduler=client)
    assert (tmp_path / "here/records.jsonl").read_text() == (tmp_path / "there/records.jsonl").read_text()
    pairs = zip(RoutingStore(tmp_path / "here").values(), RoutingStore(tmp_path / "there").values(), strict=True)
    assert all(one.topk_ids.equal(other.topk_ids) for one, other in pairs)
    assert set(client.run(lambda: len(sys.modules[cluster_tasks.__name__]._held)).values()) == {0}


def test_workers_attribute_as_this_process_would(client, captured, tmp_path, monkeypatch):
    analyse_routing(captured, out=tmp_path / "routing")
    run = partial(attribute, tmp_path / "routing", target="likelihood", candidates=3)
    here = run(out=tmp_path / "here")
    monkeypatch.setattr(run_identity.RunModel, "loaded", None)
    there = run(out=tmp_path / "there", scheduler=client)
    for name, column in (("top", "effect"), ("ablations", "measured")):
        assert [row[column] for row in there[name]] == pytest.approx([row[column] for row in here[name]], abs=1e-5)


def test_a_worker_with_other_software_or_folders_is_refused(client, model_dir, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"has transformers 5\.\S+, not 4.0. Start"):
        patch.setitem(cluster_tasks.software(), "transformers", "4.0")
        capture(model_dir, out=tmp_path / "run", scheduler=client)
    private = Path("/proc/self/cwd")  # a folder of its own in each process, as a node's scratch space is
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="does not share the folder"):
        capture(model_dir, out=private / "run", scheduler=client)
    with pytest.raises(
        InputError, match="does not share the folder"
    ):  # one that joins late is checked at its first task
        list(Cluster(client, Needs(software(), {tmp_path / "absent": 0})).map(abs, [1]))
    assert not committed(tmp_path / "run")


def test_a_workers_refusal_reaches_the_client(client, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    with pytest.raises(InputError, match="Raise max_memory"):
        capture(folder, out=tmp_path / "run", max_memory="10MB", scheduler=client)


def test_local_workers_listen_on_loopback_alone_and_a_deadly_task_ends_the_run():
    before = dict(os.environ)
    with open_cluster("local:2") as cluster:
        processes = [psutil.Process(each) for each in (os.getpid(), *cluster.client.run(os.getpid).values())]
        assert {each.laddr.ip for process in processes for each in process.net_connections()} == {"127.0.0.1"}
        with pytest.raises(RunFailed, match="Several workers died"):
            list(cluster.map(os._exit, [1]))
    assert dict(os.environ) == before


def test_the_command_takes_a_scheduler(model_dir, captured, tmp_path):
    command = ["run", "capture", "--model", model_dir, "--shard-size", 10, "--out", tmp_path, "--scheduler"]
    for wrong in ("local:0", "scheduler.json"):
        refused = workbench(*command, wrong)
        assert (refused.returncode, "is not local:N" in refused.stderr) == (2, True)
    assert workbench(*command, "local:2").returncode == 0
    assert snapshot(tmp_path / "shards") == snapshot(captured / "shards")
