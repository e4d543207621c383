"""The routing pipeline: its folder, its parameters, its report and its stored format."""

import csv
import json
import re
import shutil
from html import unescape

import polars as pl
import pytest
import torch
from helpers import ROOT, samples, snapshot, workbench, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.hashing import sha256_file
from analysis_lib.core.manifest import read_manifest
from analysis_lib.core.runs import Run
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing import analysis
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.overlap import routing_overlap
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run


@pytest.fixture(scope="module")
def done(captured, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    shutil.copytree(captured, folder / "capture")
    analyse_routing(folder / "capture", out=folder / "routing")
    return folder


@pytest.fixture
def moved(done, tmp_path):
    return shutil.copytree(done, tmp_path / "moved")


def assert_same_tables(folder, other, but=()):
    tables, expected = read_analysis(folder).tables, read_analysis(other).tables
    assert tables.keys() == expected.keys()
    assert [
        name
        for name in tables
        if not tables[name].select(pl.exclude(but)).equals(expected[name].select(pl.exclude(but)))
    ] == []


def test_the_shipped_capture_is_small_whole_and_of_the_samples():
    folder = sample_path("capture")
    assert sum(path.stat().st_size for path in folder.rglob("*")) <= 4_000_000
    assert "4 files hashed" in verify_run(folder)
    assert read_manifest(folder).inputs == {"../chains.jsonl": sha256_file(sample_path("chains.jsonl"))}


def test_the_csv_holds_the_tables_numbers(done):
    assert pl.read_csv(done / "routing/specialists.csv").equals(read_analysis(done / "routing").tables["specialists"])


def test_a_finished_run_moves_with_its_store_and_does_no_work(moved, monkeypatch):
    before = snapshot(moved / "routing")
    monkeypatch.setattr(analysis, "analysis_of", None)
    analyse_routing(moved / "capture", out=moved / "routing")
    after = snapshot(moved / "routing")
    assert after == before
    assert read_analysis(moved / "routing").labelled.store.path.resolve() == moved / "capture"
    assert "matches its manifest" in verify_run(moved / "routing")


def test_the_tables_open_without_the_store(moved):
    shutil.rmtree(moved / "capture")
    opened = read_analysis(moved / "routing")
    assert len(opened.tables["load"]) == 32
    with pytest.raises(InputError, match="cannot be opened"):
        opened.labelled  # noqa: B018


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"holdout": 0.2}, {"min_effect": 0.1}, {"group_field": "topic"}, {"patterns": {"a": "e"}}]
)
def test_a_used_folder_refuses_other_settings_and_stays_whole(moved, change):
    before = snapshot(moved)
    with pytest.raises(InputError, match=f"made with {next(iter(change))} ="):
        analyse_routing(moved / "capture", out=moved / "routing", **change)
    assert snapshot(moved) == before


def test_changed_labels_are_refused_and_a_failed_overwrite_loses_nothing(moved):
    records = samples()
    records[3]["spans"][0]["end"] = 99_999
    path, before = write_jsonl(moved / "labels.jsonl", records), snapshot(moved / "routing")
    for overwrite, message in [(False, "made with records ="), (True, f"record '{records[3]['idx']}', span 0")]:
        with pytest.raises(InputError, match=message):
            analyse_routing(moved / "capture", path, moved / "routing", overwrite=overwrite)
    assert snapshot(moved / "routing") == before


@pytest.mark.parametrize("writes", [0, 5])
def test_a_stopped_or_damaged_run_is_finished_by_the_same_call(done, tmp_path, monkeypatch, writes):
    write, calls = Run.write, []

    def failing(run, *arguments):
        calls.append(write(run, *arguments))
        if len(calls) > writes:
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Run, "write", failing)
        analyse_routing(done / "capture", out=tmp_path)
    with pytest.raises(InputError, match="unfinished"):
        read_analysis(tmp_path)
    analyse_routing(done / "capture", out=tmp_path)
    (tmp_path / "tables/load.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="load.parquet is missing or has changed"):
        read_analysis(tmp_path)
    analyse_routing(done / "capture", out=tmp_path)
    assert_same_tables(tmp_path, done / "routing")


def test_held_out_groups_are_in_no_table(captured, model_dir, tmp_path):
    report = analyse_routing(captured, out=tmp_path / "held", group_field="topic", holdout=0.25)
    kept = [record for record in samples() if record["topic"] not in report["held_out"]]
    assert (len(report["held_out"]), report["records"]) == (2, len(kept))
    with pytest.warns(UserWarning, match="records lacks them"):
        analyse_routing(
            captured, write_jsonl(tmp_path / "kept.jsonl", kept[::-1]), tmp_path / "kept", group_field="topic"
        )
    assert_same_tables(tmp_path / "held", tmp_path / "kept", but=["token"])  # a byte shows as any character that has it


def test_pt_shards_give_the_tables_of_their_capture(done, model_dir, tmp_path):
    RoutingStore(done / "capture").export_pt(tmp_path / "pt")
    records = sample_path("chains.jsonl")
    analyse_routing(tmp_path / "pt", records, tmp_path / "full", tokenizer=model_dir, num_experts=8)
    assert_same_tables(tmp_path / "full", done / "routing")
    assert read_analysis(tmp_path / "full").labelled.records[0].text == samples()[0]["cot"]

    with pytest.warns(UserWarning, match="taking 8 experts"):
        report = analyse_routing(tmp_path / "pt", records, tmp_path / "bare", label_field="topic", group_field="idx")
    specialists = read_analysis(tmp_path / "bare").tables["specialists"]
    assert specialists["risk_difference"].null_count() == specialists["within_token_difference"].count() == 0
    assert any("taking 8 experts" in sentence for sentence in report["findings"])
    with pytest.raises(InputError, match="made with tokenizer = None"):
        analyse_routing(
            tmp_path / "pt", records, tmp_path / "bare", label_field="topic", group_field="idx", tokenizer=model_dir
        )


def test_overlap_is_the_mean_share_of_experts_in_common(captured, tokenizer, tmp_path):
    tiny_model("granitemoe", seed=1).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    capture(tmp_path / "model", out=tmp_path / "other")
    report = analyse_routing(captured, out=tmp_path / "run", compare=tmp_path / "other")
    stores = RoutingStore(captured), RoutingStore(tmp_path / "other")
    own, other = (torch.cat([record.topk_ids[:, 2] for record in store.values()]).tolist() for store in stores)
    assert report["overlap"][2]["overlap"] == pytest.approx(
        sum(len({*a} & {*b}) for a, b in zip(own, other, strict=True)) / 2 / len(own)
    )

    capture(tmp_path / "model", out=tmp_path / "cut", max_tokens=5)
    with pytest.raises(InputError, match="has other tokens"):
        routing_overlap(stores[0], RoutingStore(tmp_path / "cut"))


@pytest.mark.parametrize(
    "bad",
    [{"holdout": 1}, {"holdout": -0.1}, {"min_effect": 5}, {"seed": -1}, {"num_experts": 0}, {"patterns": {"a": 1}}],
)
def test_bad_parameters_are_refused_by_name(captured, tmp_path, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        analyse_routing(captured, out=tmp_path / "run", **bad)
    assert not (tmp_path / "run").exists()


def report_text(folder):
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "Warning" not in page
    return unescape(re.sub("<[^>]*>", "", page))


def test_the_command_keeps_users_text_as_text(captured, tmp_path):
    names = ["=1+1", "<script>$\\frac$ 鶴🙂"]
    (tmp_path / "params.json").write_text(json.dumps({"patterns": {names[0]: "[12]"}}))
    arguments = ["-f", tmp_path / "params.json", f"--patterns.{names[1]}", r"[^.]*\bis\b[^.]*"]
    result = workbench("run", "routing", "--store", captured, *arguments, "--out", tmp_path / "run")
    assert result.returncode == 0 and "Glyph" not in result.stderr, result.stderr
    assert all(name in report_text(tmp_path / "run") for name in names)
    with (tmp_path / "run/specialists.csv").open(encoding="utf-8") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"'=1+1", names[1]}


@pytest.mark.parametrize(
    ("records", "opening"),
    [([{"cot": "a"}], "These records have no labels"), (samples(3), "There are too few groups for any claim")],
)
def test_the_report_says_when_there_is_nothing_to_claim(model_dir, tmp_path, records, opening):
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "capture")
    result = workbench("run", "routing", "--store", tmp_path / "capture", "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert opening in report_text(tmp_path / "run")
    assert read_analysis(tmp_path / "run").tables["specialists"]["q_value"].count() == 0


def test_a_version_1_analysis_still_opens():
    folder = ROOT / "tests/fixtures/routing_analysis_v1"
    opened = read_analysis(folder)
    assert "matches its manifest" in verify_run(folder)
    assert len(opened.tables) == 13 and opened.summary["labels"] == opened.labelled.labels == ["digit", "word"]
    assert opened.tables["specialists"].equals(
        pl.read_csv(folder / "specialists.csv", schema=opened.tables["specialists"].schema)
    )
