"""The `label` pipeline, what `routing` makes of it, and its review."""

import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from browser import lab_page
from helpers import ROOT, read_jsonl, samples, snapshot, wait_for, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from analysis_lib.chains.records import read_records
from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.labelling import local_judge
from analysis_lib.labelling.behaviours import read_behaviours
from analysis_lib.labelling.pipeline import label
from analysis_lib.labelling.questions import Questions
from analysis_lib.labelling.sentences import chain_sentences
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.causal.held_out_loss import make_trials, trial_losses
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.results import analysis_of
from analysis_lib.runner.verifying import verify_run
from analysis_lib.widgets import LabelReview


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is 3.14159.", "Then 0.5 * 2 = 1.", "Is 5! = 120?"],
        ["Solve for x.", "Add it to side A.", "Then Dr. Ito has 3 in.", "So, e.g. the Nile."],
        ["She pays 5$/day.", "Wait, type ``` there.", "It is 6$/day."],
        ["He has $5.", "She has $7.", "So $12."],
        [r"Take \(a = 1. B = 2\) now.", "$$\nx = 1. \\\\\nY = 2.\n$$", "\\begin{align}\na &= 1.\n\nB\n\\end{align}"],
        ["Call `a.b(). C` first.", "```python\nx = 1.\n\nprint(x). Y\n```", "Done."],
        ["An open \\[ bracket.", "Next one."],
    ],
)
def test_formulas_numbers_and_code_stay_whole(sentences):
    for text in (" ".join(sentences), "\r\n".join(sentences)):
        if "\n" in text.replace("\r\n", "") and "\r" not in text:
            continue  # a block starts on a line of its own
        assert [text[start:end] for start, end in chain_sentences(text)] == sentences


@given(st.lists(st.sampled_from(["A", "b", "1", ".", " ", "\n", "$", "`", "```", "\\[", "\\]", "!", "é"])).map("".join))
def test_every_letter_is_in_just_one_sentence(text):
    spans = chain_sentences(text)
    assert all(before[1] <= after[0] for before, after in zip(spans, spans[1:], strict=False))
    assert [c for start, end in spans for c in text[start:end] if c.isalnum()] == [c for c in text if c.isalnum()]


CHAIN = "Let me find x. Recall the formula. So x = 4. Wait, no. Let me check 2 + 2 = 4. Fine. The answer is 4."
LABELS = ["planning", "recall", "computation", "backtracking", "verification", "other", "conclusion"]


def labels_in(folder):
    return [[span["label"] for span in record["spans"]] for record in read_jsonl(folder / "records.jsonl")]


def test_ready_and_own_behaviours(tmp_path):
    records, own = (
        write_jsonl(tmp_path / "chains.jsonl", [{"response": CHAIN, "spans": [[0, 3, "x"]]}]),
        tmp_path / "own.yaml",
    )
    label(records, tmp_path / "run")
    (record,) = read_jsonl(tmp_path / "run/records.jsonl")
    assert labels_in(tmp_path / "run") == [LABELS]
    assert (record["cot"], record["labelled_by"], record["given_spans"]) == (CHAIN, "rules", [[0, 3, "x"]])

    own.write_bytes("content:\r\n  description: Is pleased.\r\n  cues: \\bfine\\b\r\n".encode("utf-16"))
    label(records, tmp_path / "run", behaviours=[own, "computation"])
    assert labels_in(tmp_path / "run") == [["other", "other", "computation", "other", "other", "content", "other"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- name: a\n  description: b\n  cue: x", "behaviour 1: .*Did you mean 'cues'"),
        ("- name: a\n  description: b", "no cues for rules"),
        ("a: {description: b, cues: ['(']}", "not a regular expression"),
        ('a: {description: b, cues: ["\\d"]}', "single quotes"),
        ('a: {description: b, cues: ["\\bno"]}', "single quotes"),
        ("a: b\na: c", "a name twice"),
        ("Other: b", "'other' is taken"),
        ("", "no behaviours"),
    ],
)
def test_a_faulty_file_of_behaviours_is_named(tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        label(out=tmp_path / "run", behaviours=tmp_path / "own.yaml")


def test_agreement_is_that_of_a_confusion_matrix(tmp_path):
    chains = [{"idx": n, "problem_id": n // 2, "cot": f"Wait, {n}. Hmm, yes. Good."} for n in range(10)]
    spans = [
        [[0, 8, "backtrack"]] + [[9, 18, "Backtracking"]] * (n < 3) + [[19, 24, "backtrack"]] * (n < 4)
        for n in range(10)
    ]
    reference = write_jsonl(tmp_path / "reference.jsonl", [{"idx": n, "spans": own} for n, own in enumerate(spans)])
    report = label(write_jsonl(tmp_path / "chains.jsonl", chains), tmp_path / "run", reference=reference)
    (row,) = report["agreement"]
    observed, chance = (13 + 6) / 30, (20 * 17 + 10 * 13) / 900
    assert [row[n] for n in ("precision", "recall", "kappa")] == pytest.approx(
        [13 / 20, 13 / 17, (observed - chance) / (1 - chance)]
    )
    assert row["problems"] == 5 and row["kappa_ci_low"] < row["kappa"] < row["kappa_ci_high"]

    write_jsonl(reference, [{"idx": 0, "cot": "Another text.", "spans": [[0, 3, "recall"]]}])
    with pytest.raises(InputError, match="has another text"):
        label(tmp_path / "chains.jsonl", tmp_path / "run", reference=reference)


@pytest.mark.parametrize("family", ["granitemoe", "jamba"])
def test_a_judges_probabilities_are_those_of_a_plain_pass(tokenizer, tmp_path, monkeypatch, family):
    model, records = tiny_model(family), write_jsonl(tmp_path / "chains.jsonl", [{"cot": "Add them. It is 4. Wait."}])
    model.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    options = {"judge": tmp_path / "judge", "behaviours": ["recall"], "device": "cpu"}
    with pytest.raises(InputError, match="No sentence got a label: the judge was not going to give a letter"):
        label(records, tmp_path / "refused", **options)

    monkeypatch.setattr(local_judge, "LEAST_MASS", 0)
    label(records, tmp_path / "run", **options)
    questions = Questions(read_behaviours(["recall"]), lettered=True).about(["Add them.", "It is 4.", "Wait."])
    for span, question in zip(read_jsonl(tmp_path / "run/records.jsonl")[0]["spans"], questions, strict=True):
        ids = tokenizer.encode(f"<s>user: {question}\nassistant: ") + tokenizer.encode("Label:")
        chances = model(torch.tensor([ids])).logits[0, -1].softmax(dim=0)
        spelt = [[tokenizer.encode(text) for text in (letter, f" {letter}")] for letter in "AB"]
        first, second = (sum(chances[own[0]].item() for own in each if len(own) == 1) for each in spelt)
        assert span["probabilities"]["recall"] == pytest.approx(first / (first + second), abs=1e-3)

    monkeypatch.setattr(local_judge, "placed_model", None)
    assert label(records, tmp_path / "run", **options)["labelled_by"] == "judge"


@pytest.mark.parametrize("by", ["rules", "patterns"])
def test_the_routing_of_cue_words_changes_no_evidence(captured, tmp_path, by):
    label(captured, tmp_path / "run")
    how = {"records": tmp_path / "run"} if by == "rules" else {"patterns": {"sum": "sentence:="}}
    labelled = label_routing(captured, **how)
    store = dict(labelled.store)
    for record in labelled.records:
        own = store[record.idx]
        cues = [n for n, (start, end) in enumerate(own.offsets.tolist()) if "=" in own.text[start:end]]
        assert by == "rules" or cues == ([] if record.cues is None else record.cues.tolist())
        if record.cues is not None:
            own.topk_ids[record.cues] = torch.tensor([0, 1], dtype=torch.int16)

    def evidence(routing):
        tables = analysis_of(routing, seed=0).tables
        return tables["specialists"].to_dicts(), tables["calibration"].to_dicts(), tables["probe"].to_dicts()

    assert "cue words" in str(labelled.notes) and evidence(replace(labelled, store=store)) == evidence(labelled)
    naive = replace(labelled, store=store, records=[replace(record, cues=None) for record in labelled.records])
    largest = [pl.DataFrame(evidence(each)[0])["risk_difference"].to_numpy() for each in (naive, labelled)]
    assert not np.allclose(*largest, equal_nan=True)


def test_steering_counts_no_loss_at_a_cue_or_for_one(captured, model_dir):
    labelled = label_routing(captured, patterns={"sum": "sentence:="})
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    trial = next(each for each in make_trials(labelled, "sum", tokenizer, model.config, 2048) if each.on_label.any())
    (row,) = trial_losses(model, [trial], batched=False, advance=int).to_dicts()

    ids = trial.token_ids
    chances = model(torch.tensor([trial.prompt_ids + ids])).logits[0, -len(ids) :].log_softmax(-1)
    free = [n for n in range(len(ids) - 1) if "=" not in tokenizer.decode(ids[n : n + 2])]
    for side, wanted in (("label", True), ("rest", False)):
        losses = [-chances[n, ids[n + 1]].item() for n in free if trial.on_label[n] == wanted]
        assert (row[f"{side}_tokens"], row[f"{side}_loss"]) == (len(losses), pytest.approx(sum(losses), rel=1e-4))


def test_a_review_is_kept_applied_and_never_passed_over(tmp_path):
    records, run = write_jsonl(tmp_path / "chains.jsonl", [{"cot": CHAIN}]), tmp_path / "run"
    label(records, run)
    review = LabelReview(run)
    assert "<mark>Let me check 2 + 2 = 4.</mark>" in review.html  # it has three behaviours' cues
    for key in ("1", "ArrowLeft", "6", "Enter"):
        review.press(key)
    with pytest.raises(InputError, match="has been reviewed since"):
        list(read_records(run))

    saved = (run / "review.jsonl").read_bytes()
    report = label(records, run, overwrite=True, reference=run / "review.jsonl")
    assert (run / "review.jsonl").read_bytes() == saved and report["agreement"][0]["sentences"] == 2
    (record,) = read_records(run)
    assert [span["label"] for span in record.values["spans"]] == [*LABELS[:4], "computation", *LABELS[5:]]
    assert record.values["spans"][4]["machine_label"] == "verification"
    finished = snapshot(run)
    label(records, run, reference=run / "review.jsonl")
    assert snapshot(run) == finished and verify_run(run)


@pytest.mark.slow
def test_keys_review_labels_in_a_browser(tmp_path):
    chains = [{"idx": "<i>", "cot": "Wait, let me check $x$ <b>is</b> 2 + 2. Hmm, 1 = 1."}, *samples(2)]
    label(write_jsonl(tmp_path / "chains.jsonl", chains), tmp_path / "run")
    with lab_page(tmp_path, "label", tmp_path / "run") as page:
        expect(page.locator(".wb-review mark")).to_have_text("Wait, let me check $x$ <b>is</b> 2 + 2.")
        cells = page.locator(".jp-Cell.jp-CodeCell").count()
        page.locator(".wb-context").click()
        for key in ("1", "Enter", "ArrowRight", "0"):
            page.keyboard.press(key)
        page.locator(".wb-review button", has_text="recall").click()
        expect(page.locator(".wb-place")).to_contain_text("Sentence 6 of")
        wait_for(lambda: len(read_jsonl(tmp_path / "run/review.jsonl")) == 4)
        assert page.locator(".jp-Cell.jp-CodeCell").count() == cells
        page.screenshot(path=tmp_path / "review.png")
    found = [row["label"] for row in read_jsonl(tmp_path / "run/review.jsonl")]
    assert found == ["conclusion", "backtracking", "other", "recall"]


def test_version_1_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/labels_v1", tmp_path / "run")
    verify_run(folder)
    labelled = label_routing(sample_path("capture"), folder)
    assert (
        len(labelled.records) == 1 and labelled.records[0].cues is not None and "1 reviewed" in LabelReview(folder).html
    )
