"""What the capture pipeline does in a folder that has been used."""

import errno
import json
import os
import shutil
import tracemalloc
from itertools import count

import pytest
from helpers import read_jsonl, samples, snapshot, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.capture import capture
from analysis_lib.routing.engine import capturing
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(model_dir, tmp_path, out):
    def run(records, model=model_dir, out=out, **options):
        return capture(model, write_jsonl(tmp_path / "in.jsonl", records), out, **{"shard_size": 3} | options)

    return run


@pytest.fixture
def routed(monkeypatch):
    """The number of records in each call to the engine."""
    calls, route = [], CaptureEngine.route

    def counting(self, sequences, *rest):
        calls.append(len(sequences))
        return route(self, sequences, *rest)

    monkeypatch.setattr(CaptureEngine, "route", counting)
    return calls


def forbid_loading(monkeypatch):
    monkeypatch.setattr(capturing, "open_engine", lambda *_: pytest.fail("the model was loaded"))


def test_a_finished_run_loads_nothing_and_changes_nothing(run, out, monkeypatch):
    first = run(samples(7))
    before = snapshot(out)
    forbid_loading(monkeypatch)
    assert run(samples(7)) == first | {"shards_reused": 3}
    assert snapshot(out) | {"report.json": b""} == before | {"report.json": b""}


def test_new_labels_reach_the_copy_and_need_no_model(run, out, monkeypatch):
    run(samples(4))
    (out / "report.html").write_text("about the old labels")
    forbid_loading(monkeypatch)
    relabelled = [record | {"spans": [], "grade": "A"} for record in samples(4)]
    run(relabelled)
    assert read_jsonl(out / "records.jsonl") == relabelled
    assert not (out / "report.html").exists()
    verify_run(out)


def test_appending_routes_only_the_new_records_and_never_across_shards(run, out, routed):
    run(samples(4))
    before = RoutingStore(out)["quadratic"]
    run(samples(8))
    store = RoutingStore(out)
    assert routed == [3, 1, 2, 2]
    assert store.sample_ids == [record["idx"] for record in samples(8)]
    assert store["quadratic"].topk_gates.equal(before.topk_gates)


def test_mending_a_skipped_record_routes_only_that_one(run, out, routed):
    run([samples()[0] | {"cot": ""}, *samples(5)[1:]])
    assert run(samples(5))["skipped"] == 0
    assert routed == [2, 2, 1]
    assert RoutingStore(out).sample_ids == [record["idx"] for record in samples(5)]


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_a_damaged_shard_is_made_again(run, out, routed, damage):
    run(samples(7))
    before, shard = snapshot(out, "*.safetensors"), out / "shards/shard_0001.safetensors"
    data = shard.read_bytes()
    flipped = data[:-900] + bytes([data[-900] ^ 1]) + data[-899:]
    shard.write_bytes({"flip": flipped, "cut": data[:100]}.get(damage, before["shards/shard_0000.safetensors"]))
    if damage == "delete":
        shard.unlink()
    with pytest.raises(InputError, match="shard_0001"):
        verify_run(out)
    with pytest.raises(InputError, match="shard_0001"):
        list(RoutingStore(out).values())

    run(samples(7))
    assert routed == [3, 3, 1, 3]
    assert snapshot(out, "*.safetensors") == before


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (samples(5), {"dtype": "bfloat16"}, "dtype = 'float32', not 'bfloat16'"),
        (samples(5), {"device": "cuda"}, "device = 'cpu', not 'cuda'"),
        (samples(5), {"max_tokens": 10}, "max_tokens"),
        (samples(5), {"with_prompt": False}, "with_prompt"),
        (samples(5), {"text_field": "prompt"}, "text_field"),
        (samples(5), {"shard_size": 4}, "shard_size"),
        (samples(5), {"resume": False}, "already holds a run"),
        ([*samples(4), samples()[4] | {"cot": "Other."}], {}, "'tickets'"),
        ([*samples(4), samples()[4] | {"prompt": "Other?"}], {}, "'tickets'"),
        (samples(3), {}, "'quadratic'"),
        (samples(4), {}, "'tickets'"),
        ([samples()[1], samples()[0], *samples(5)[2:]], {}, "'tank'"),
        ([{"cot": 5}], {"overwrite": True}, "cot must be text"),
    ],
)
def test_a_refused_run_leaves_the_folder_as_it_was(run, out, records, options, message):
    run(samples(5))
    before = snapshot(out)
    with pytest.raises(InputError, match=message):
        run(records, **options)
    assert snapshot(out) == before


def test_a_model_may_move_but_not_change(run, model_dir, tmp_path):
    run(samples(2))
    moved = shutil.copytree(model_dir, tmp_path / "moved")
    assert run(samples(2), moved)["shards_reused"] == 1
    tiny_model("granitemoe", seed=1).save_pretrained(moved)
    with pytest.raises(InputError, match="made with model = "):
        run(samples(2), moved)


def test_overwrite_removes_only_what_a_run_wrote(run, out):
    run(samples(7))
    (out / "shards/notes.txt").write_text("mine")
    run(samples(2), overwrite=True, max_tokens=4)
    assert sorted(snapshot(out / "shards")) == ["notes.txt", "shard_0000.safetensors"]
    assert [len(record.token_ids) for record in RoutingStore(out).values()] == [4, 4]


@pytest.mark.parametrize("name", ["records.jsonl", "report.html", "manifest.json", "shards/shard_0000.safetensors"])
def test_a_users_own_file_is_never_replaced(run, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text('{"mine": true}')
    with pytest.raises(InputError, match=name):
        run(samples(1), overwrite=True)
    assert snapshot(out) == {name: b'{"mine": true}'}


def test_the_folder_moves_and_stands_alone(run, out, model_dir, tmp_path, monkeypatch):
    run([{"cot": "No id."}, *samples(2)])
    assert '"/' not in (out / "manifest.json").read_text()
    (tmp_path / "in.jsonl").unlink()
    (tmp_path / "far").mkdir()
    moved = out.rename(tmp_path / "far/déjà vu")
    assert "Not checked" in verify_run(moved)
    forbid_loading(monkeypatch)
    assert capture(model_dir, moved / "records.jsonl", moved, shard_size=3)["records"] == 3
    assert "Not checked" not in verify_run(moved)


def test_a_newer_format_is_refused_by_name(run, out):
    run(samples(1))
    manifest = json.loads((out / "manifest.json").read_text())
    manifest.update(format={"name": "routing_capture", "version": 3}, novelty=1)
    (out / "manifest.json").write_text(json.dumps(manifest))
    for use in (lambda: run(samples(1), overwrite=True), lambda: RoutingStore(out), lambda: verify_run(out)):
        with pytest.raises(InputError, match="'routing_capture' version 3 is newer"):
            use()


def test_a_disk_that_fills_at_any_write_leaves_a_folder_that_finishes(run, tmp_path, monkeypatch):
    records = [{"token_ids": [n + 3, 9, 9]} for n in range(4)]
    run(records, out=tmp_path / "unbroken")
    expected, sync = snapshot(tmp_path / "unbroken", "*.safetensors"), os.fsync
    for room in count():
        out, syncs = tmp_path / f"room-{room}", count()

        def filling(descriptor, syncs=syncs, room=room):
            if next(syncs) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            try:
                run(records, out=out)
                break
            except OSError:
                pass
        run(records, out=out)
        verify_run(out)
        assert snapshot(out, "*.safetensors") == expected and not list(out.rglob("*tmp"))
    assert room > 15


def test_an_interrupted_shard_is_finished_bit_for_bit(run, out, tmp_path, monkeypatch):
    run(samples(), out=tmp_path / "unbroken", shard_size=50)
    route = CaptureEngine.route

    def one_batch(self, *arguments):
        yield next(route(self, *arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CaptureEngine, "route", one_batch)
        run(samples(), shard_size=50)
    with pytest.raises(InputError, match="unfinished"):
        RoutingStore(out)
    assert (out / "shards/shard_0000.safetensors").exists()

    run(samples(), shard_size=50)
    assert snapshot(out, "*.safetensors") == snapshot(tmp_path / "unbroken", "*.safetensors")


def test_memory_does_not_grow_with_the_records(model_dir, tmp_path):
    def peak(records):
        path = write_jsonl(tmp_path / "in.jsonl", ({"cot": "so " * 40, "note": "x" * 20_000} for _ in range(records)))
        tracemalloc.start()
        try:
            capture(model_dir, path, tmp_path / str(records), shard_size=10)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports and caches
    assert peak(400) - peak(100) < 300 * 2_000  # a tenth of what the extra records hold
