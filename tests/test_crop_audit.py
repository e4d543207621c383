"""The `crops` pipeline and its explorer."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest
from browser import lab_page, slider, type_into
from helpers import ROOT, snapshot, workbench
from playwright.sync_api import expect
from polars.testing import assert_frame_equal
from stores import poke, read_store, sentences_of, write_store
from tokenizers import Tokenizer

from analysis_lib.core.errors import InputError
from analysis_lib.corpus import audit, crops, indexes, loader, windows
from analysis_lib.corpus.audit import audit_crops
from analysis_lib.corpus.crops import PrefixCropWindowDataset
from analysis_lib.corpus.invariants import CheckFailed
from analysis_lib.corpus.loader import make_loader
from analysis_lib.corpus.tokenizing import tokenize_text
from analysis_lib.corpus.windows import SentenceWindowDataset, prepare_indexes
from analysis_lib.runner.verifying import verify_run
from analysis_lib.widgets import CropExplorer

FIXTURES = ROOT / "tests/fixtures"
SETTINGS = {
    "context_length": 20,
    "probability": 0.4,
    "min_remaining_tokens": 5,
    "batch_size": 8,
    "bucket_multiplier": 6,
}
QUICK = SETTINGS | {"epochs": 2, "num_workers": 0}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    sentences = sentences_of(random.Random(0).choices(range(2, 45), k=700))
    return write_store(tmp_path_factory.mktemp("store"), sentences, sentences[:30])


def test_the_figures_are_those_of_the_items_and_the_explorer_agrees(store, tmp_path):
    report = audit_crops(store, tmp_path / "out", **QUICK)
    prepare_indexes(store, tmp_path / "index", 20)
    dataset = PrefixCropWindowDataset(store, tmp_path / "index", 0.4, 5)
    dataset.set_epoch(1)
    items, row = list(dataset), report["epochs"][1]
    offsets, after = ([item["crop_offset"] for item in items], [len(item["labels"]) for item in items])
    before = np.add(offsets, after).tolist()
    eligible = [n for n, item in zip(before, items, strict=True) if item["window_start"] == 0 and n > 5]
    expected = {"eligible": len(eligible), "cropped": np.count_nonzero(offsets), "dropped_tokens": sum(offsets)}
    expected |= {"rate": expected["cropped"] / len(eligible), "mean_length_after": np.mean(after)}
    for name, pool in (("padding_bucketed", 6), ("padding_unbucketed", 1)):
        labels = np.concatenate([batch["labels"].ravel() for batch in make_loader(dataset, 8, bucket_multiplier=pool)])
        expected[name] = (labels == -100).mean()
    assert {name: row[name] for name in expected} == pytest.approx(expected) and row["inside_character"] is None
    tables = {name: pl.read_csv(tmp_path / f"out/{name}.csv").filter(epoch=1) for name in ("offsets", "lengths")}
    for table, column, values in (
        ("offsets", "windows", offsets),
        ("lengths", "before", before),
        ("lengths", "after", after),
    ):
        assert +Counter(dict(zip(tables[table][:, 1], tables[table][column], strict=True))) == Counter(
            filter(None, values)
        )
    assert tables["offsets"]["expected"][2] == pytest.approx(sum(0.4 / (n - 5) for n in eligible if n >= 8))

    explorer = CropExplorer(tmp_path / "out")
    explorer.select(epoch=1)
    assert explorer.frame("rates").row(1, named=True) | {"inside_character": None} == row
    for name, table in tables.items():
        assert_frame_equal(explorer.frame(name), table)
    firsts = {item["sentence_index"]: item for item in items if item["window_start"] == 0}
    for shown in explorer.frame("sentences").to_dicts():
        item = firsts[shown["sentence_index"]]
        assert shown["kept"].split()[: len(item["input_ids"])] == list(map(str, item["input_ids"]))


def wrapped(owner, name, change):
    original = getattr(owner, name)
    return owner, name, lambda *arguments, **options: change(original, *arguments, **options)


BUGS = {
    "a window too few": ("pairs", wrapped(indexes, "window_counts", lambda f, n, c: np.maximum(f(n - 1, c), 1))),
    "unshifted labels": (
        "pairs",
        wrapped(
            windows,
            "gather",
            lambda f, *a: (b := f(*a)) | {"labels": np.where(b["attention_mask"], b["input_ids"], -100)},
        ),
    ),
    "wrong pad": ("padding", wrapped(windows, "gather", lambda f, tokens, batch, pad: f(tokens, batch, 1))),
    "later windows cropped": ("crops", wrapped(crops.CropRule, "eligible", lambda f, rule, n, start: f(rule, n, 0))),
    "epoch ignored": ("draws", wrapped(crops, "stream", lambda f, name, seed, epoch: f(name, seed))),
    "wrong rate": ("draws", wrapped(crops, "draw", lambda f, *a: f(*a) >> 1)),
    "short crops": ("draws", wrapped(crops.CropRule, "offsets", lambda f, *a: np.minimum(f(*a), 2))),
    "stateful draws": ("workers|resume", wrapped(crops, "draw", lambda f, key, n: f(random.getrandbits(64), n))),
    "resumes early": ("resume", wrapped(loader.WindowSampler, "_planned", lambda f, s, p, n: f(s, p, n // 6 * 6))),
    "a window twice": ("epoch", wrapped(loader.Pools, "members", lambda f, p, *a: f(p, *a).clip(p.shuffle))),
    "global generator": (
        "generator",
        wrapped(loader, "DataLoader", lambda f, *a, **o: f(*a, **o | {"generator": None})),
    ),
    "wrong lengths": ("purity", wrapped(SentenceWindowDataset, "window_lengths", lambda f, *a: f(*a) + 1)),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_audit_fails_on_a_planted_bug(store, tmp_path, monkeypatch, bug):
    check, patch = BUGS[bug]
    monkeypatch.setattr(*patch)
    pytest.raises(CheckFailed, audit_crops, store, tmp_path, **QUICK).match(f"The check '({check})' failed")
    assert not (tmp_path / "report.json").exists()
    pytest.raises(InputError, verify_run, tmp_path).match("not finished")


@pytest.mark.parametrize(
    "change", [{"probability": 0}, {"probability": 1}, {"context_length": 1}, {"batch_size": 5000}]
)
def test_settings_at_their_edges_pass_and_draw(store, tmp_path, change):
    assert audit_crops(store, tmp_path, **QUICK | {"epochs": 1, "batch_size": 200} | change)["status"] == "complete"
    explorer = CropExplorer(tmp_path)
    assert "nan" not in explorer._board.plots.html
    for view in ("rates", "offsets", "lengths", "padding"):
        explorer.save(view, tmp_path / f"figures/{view}.svg")


def test_a_used_folder_is_extended_or_refused(store, tmp_path, monkeypatch):
    own, out = shutil.copytree(store, tmp_path / "store"), tmp_path / "out"
    whole = audit_crops(own, tmp_path / "whole", **QUICK)
    audit_crops(own, out, **QUICK | {"epochs": 1})
    assert audit_crops(own, out, **QUICK) == whole and (out / "run.log").read_text().count("Audited epoch") == 2
    before = snapshot(out)
    monkeypatch.setattr(audit, "prepare_indexes", None)
    assert audit_crops(own, out, **QUICK) == whole and "matches its manifest" in verify_run(out)
    pytest.raises(InputError, audit_crops, own, out, **QUICK | {"probability": 0.5}).match("probability = 0.4")
    poke(own / "train.tokens.bin", "<H", 1, 99)
    pytest.raises(InputError, audit_crops, own, out, **QUICK).match("token_dir")
    pytest.raises(InputError, CropExplorer, out).match("has changed since")
    assert snapshot(out) == before


@pytest.mark.slow
def test_the_command_runs_on_the_samples_and_refuses_a_bad_store(store, tmp_path):
    assert workbench("run", "crops", cwd=tmp_path).returncode == 0
    report = json.loads((tmp_path / "reports/crops/report.json").read_text())
    assert {check["result"] for check in report["checks"]} == {"passed"}
    assert "<del" in (tmp_path / "reports/crops/report.html").read_text()
    poke(shutil.copytree(store, tmp_path / "bad") / "train.tokens.bin", "<H", 1, 65_000)
    result = workbench("run", "crops", "--token-dir", "bad", "--out", "other", cwd=tmp_path)
    assert result.returncode == 2 and "train.tokens.bin, token 1" in result.stderr and "Traceback" not in result.stderr


def test_crops_inside_a_character_are_counted_and_shown_whole(tmp_path):
    lines = [f"<i>{number}番目の長い文です。" for number in range(60)]
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    tokenize_text(tmp_path / "a.txt", tmp_path / "store", vocab_size=260, validation_fraction=0, test_fraction=0)
    report = audit_crops(tmp_path / "store", tmp_path / "out", probability=1, epochs=1, num_workers=0)
    prepare_indexes(tmp_path / "store", tmp_path / "index", 128)
    items = PrefixCropWindowDataset(tmp_path / "store", tmp_path / "index", 1)
    dropped = [line.encode()[: item["crop_offset"] - 1] for line, item in zip(lines, items, strict=True)]
    assert (
        report["epochs"][0]["inside_character"]
        == sum("\ufffd" in part.decode(errors="replace") for part in dropped)
        > 0
    )
    for shown in report["examples"]:
        assert shown["dropped"] + shown["partly_dropped"] + shown["kept"] == lines[shown["sentence_index"]]
        assert shown["dropped"] == dropped[shown["sentence_index"]].decode(errors="ignore")
    assert "<i>" not in CropExplorer(tmp_path / "out")._board.sentences.html


def test_the_explorers_controls_and_refusals(store, tmp_path):
    explorer = CropExplorer(store)
    board = explorer._board
    board.controls["probability"].value, board.controls["source"].value = 1, "<b>books"
    assert explorer.frame("rates")["rate"].to_list() == [1] * 4
    assert set(explorer.frame("sentences")["source"]) == {"<b>books"} and "<b>books" not in board.sentences.html
    explorer.select(context_length=2048, epoch=77, source=None)
    assert (board.controls["context_length"].value, board.controls["source"].label) == (2048, "all")
    before = explorer.frame("sentences")
    for choices in ({"probability": 2}, {"epoch": -1}, {"source": "nope"}, {"context": 4}):
        pytest.raises(InputError, explorer.select, **choices)
    assert_frame_equal(explorer.frame("sentences"), before)
    tokenize_text(out=tmp_path / "other")
    pytest.raises(InputError, CropExplorer, store, tmp_path / "other").match("Give the store's own")
    pytest.raises(InputError, CropExplorer, FIXTURES / "routing_capture_v1").match("routing_capture")


def test_version_1_folders_open_and_give_the_same_batches(tmp_path):
    folder = shutil.copytree(FIXTURES / "corpus_v1", tmp_path / "copy")
    for name in ("tokenize", "tokenize/tokens", "index", "crops"):
        assert "matches" in verify_run(folder / name)
    expected = json.loads((folder / "expected.json").read_text())
    dataset = PrefixCropWindowDataset(folder / "tokenize/tokens", folder / "index", 0.5, 3)
    batches = make_loader(dataset, 4, bucket_multiplier=3)
    batches.batch_sampler.set_epoch(1)
    assert [batch["labels"].tolist() for batch in batches] == expected["labels"]
    assert CropExplorer(folder / "crops").frame("rates")["dropped_tokens"][0] == expected["dropped_tokens"]
    settings = {"context_length": 12, "probability": 0.5, "min_remaining_tokens": 3, "batch_size": 4}
    report = audit_crops(folder / "tokenize", folder / "crops", **settings, epochs=2, num_workers=0)
    assert report["epochs"][0]["dropped_tokens"] == expected["dropped_tokens"]


@pytest.mark.slow
def test_public_text_goes_through_both_pipelines_and_the_browser(public_data, tmp_path):
    assert workbench("run", "tokenize", "--inputs", public_data / "text", cwd=tmp_path).returncode == 0
    assert workbench("run", "crops", "--token-dir", "reports/tokenize", cwd=tmp_path).returncode == 0
    tokenizer, letters = Tokenizer.from_file(str(tmp_path / "reports/tokenize/tokens/tokenizer.json")), Counter()
    for source, ids in sum(read_store(tmp_path / "reports/tokenize/tokens").values(), []):
        letters.update((source, letter) for letter in "".join(tokenizer.decode(ids).split()))
    files = {path.name: "".join(path.read_text(encoding="utf-8").split()) for path in (public_data / "text").iterdir()}
    assert letters == Counter((name, letter) for name, text in files.items() for letter in text)
    epochs = json.loads((tmp_path / "reports/crops/report.json").read_text())["epochs"]
    with lab_page(tmp_path, "crops", "reports/crops") as page:
        slider(page, "Epoch").press("ArrowRight")
        expect(page.locator(".wb-totals")).to_contain_text(f"{epochs[1]['dropped_tokens']:,} tokens dropped")
        page.get_by_label("Source", exact=True).select_option(label="ja-kokoro.txt")
        expect(page.locator(".wb-sentences tr", has_text="ja-kokoro.txt")).to_have_count(8)


@pytest.mark.slow
def test_every_control_works_in_the_browser(tmp_path):
    twin = CropExplorer()
    names = {"probability": "Probability", "min_remaining_tokens": "Minimum left", "context_length": "Context"}
    names |= {"epoch": "Epoch", "batch_size": "Batch size", "bucket_multiplier": "Bucket size"}
    with lab_page(tmp_path, "crops") as page:
        for (name, text), value in zip(names.items(), (0.8, 3, 16, 5, 4, 2), strict=True):
            type_into(page, text, value)
            twin.select(**{name: value})
            titles = [twin._views.chart(view).title for view in ("rates", "offsets", "lengths", "padding")]
            expect(page.locator(".wb-chart > b")).to_have_text(titles)
        struck = page.locator(".wb-sentences del")
        expect(struck).to_have_text(["<s>" + text for text in twin.frame("sentences")["dropped"]])
        expect(struck.first).to_have_css("text-decoration-line", "line-through")
        page.get_by_role("button", name="Next", exact=True).click()
        expect(page.get_by_text("Sentences 9 to 16")).to_be_visible()
        page.get_by_role("button", name="Save figure and CSV").click()
        expect(page.locator(".wb-status")).to_contain_text("Saved")
    assert_frame_equal(pl.read_csv(tmp_path / "figure.csv"), twin.figure("rates").data)


def test_the_explorers_sample_of_a_large_store_has_its_small_files(tmp_path):
    store = write_store(tmp_path / "store", [[2, *[4] * 18, 3]] * 150_000 + [[2, *[4] * 78, 3]] * 300)
    lengths = CropExplorer(store).frame("lengths")
    assert lengths.filter(length=79)["before"].item() / lengths["before"].sum() == pytest.approx(300 / 150_300, rel=0.2)
