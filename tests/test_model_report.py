"""The `load_model` pipeline."""

import io
import json
import math
import shutil

import polars as pl
import pytest
import torch
from helpers import ROOT, snapshot, workbench, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from rwkv_models import peer_logits, random_weights
from transformers import AutoModelForCausalLM

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.corpus.inputs import TextFile
from analysis_lib.models import rwkv7
from analysis_lib.models.tiny_gpt import TinyGPTConfig, TinyGPTForCausalLM
from analysis_lib.runner.verifying import verify_run
from analysis_lib.scoring import inspection
from analysis_lib.scoring.inspection import inspect_model
from analysis_lib.scoring.perplexity import cut, sample_passages

TEXTS = ["One, two.", "  Déjà vu\n\nagain. ", "鶴", "A fourth <|endoftext|> text", "Five", "And six."]


@pytest.fixture
def table(tmp_path):
    return {
        "texts": write_jsonl(tmp_path / "in.jsonl", [{"body": text} for text in [*TEXTS, " "]]),
        "text_field": "body",
    }


def test_the_figures_are_those_of_the_rwkv_package(tmp_path, table):
    torch.save(random_weights(vocab=256), path := tmp_path / "model.pth")
    report = inspect_model(path, tmp_path / "run", temperature=0, new_tokens=1, prompt="ab", **table)
    nats, sizes = [], [len(text.encode()) for text in TEXTS]
    for ids in (torch.tensor([0, *text.encode()]) for text in TEXTS):
        nats.append(torch.nn.functional.cross_entropy(peer_logits(path, ids)[0][:-1], ids[1:], reduction="sum").item())
    assert pl.read_csv(tmp_path / "run/passages.csv")["nats"].to_list() == pytest.approx(nats, rel=1e-5)
    assert report["perplexity"] == pytest.approx(math.exp(sum(nats) / sum(sizes)), rel=1e-5)

    bits = torch.tensor(
        [(sum(nats) - own) / (sum(sizes) - size) / math.log(2) for own, size in zip(nats, sizes, strict=True)]
    )
    margin = 2.5706 * bits.std().item() * 5 / 6**0.5
    assert report["bits_per_byte_interval"] == pytest.approx(
        [report["bits_per_byte"] + sign * margin for sign in (-1, 1)], rel=1e-4
    )
    likeliest = peer_logits(path, torch.tensor(list(b"\0ab")))[0][-1].argmax().item()
    assert report["sample"] == bytes([likeliest]).decode(errors="replace")
    assert all(
        words in " ".join(report["findings"]) for words in ("taken for bytes", "may be untrained", "passed 3 checks")
    )
    assert pl.read_csv(tmp_path / "run/tensors.csv").filter(use="unused")["key"].to_list() == [
        f"blocks.0.att.v{n}" for n in range(3)
    ]


def test_a_transformers_models_perplexity_is_its_own_loss(model_dir, tokenizer, tmp_path):
    (tmp_path / "one.txt").write_text(text := "The ferry was late, and so were we.")
    report = inspect_model(model_dir, tmp_path / "run", texts=tmp_path / "one.txt", device="cpu")
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = torch.tensor([[start, *tokenizer.encode(text, add_special_tokens=False)]])
    loss = AutoModelForCausalLM.from_pretrained(model_dir)(ids, labels=ids).loss.item()
    assert (report["perplexity"], report["perplexity_interval"]) == (pytest.approx(math.exp(loss), rel=1e-4), None)
    assert report["bits_per_byte"] == pytest.approx(loss * (ids.numel() - 1) / len(text) / math.log(2), rel=1e-4)


def test_a_short_context_is_scored_in_windows(tmp_path):
    model = TinyGPTForCausalLM(
        TinyGPTConfig(vocab_size=256, context_length=16, d_model=8, n_heads=1, n_layers=1)
    ).eval()
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "one.txt").write_text(text := "Twenty-four characters.\n")
    report = inspect_model(tmp_path / "model", tmp_path / "run", texts=tmp_path / "one.txt", device="cpu")
    ids = torch.tensor([10, *text.encode()])
    logits = torch.cat([model(ids[None, :16]).logits[0], model(ids[None, 16:24]).logits[0]])
    assert report["perplexity"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, ids[1:]).exp().item(), rel=1e-5
    )
    assert "was started afresh within 1 passage" in report["findings"][-3]
    with pytest.raises(InputError, match="prompt has 25 tokens"):
        inspect_model(tmp_path / "model", tmp_path / "other", prompt=text)


def test_a_model_with_no_tokenizer_is_still_checked(tmp_path):
    torch.save(random_weights(), tmp_path / "model.pth")
    report = inspect_model(tmp_path / "model.pth", tmp_path / "run")
    assert (report["perplexity"], report["sample"], len(report["checks"])) == (None, None, 3)
    assert "Give one as tokenizer" in report["findings"][-1]
    assert "matches its manifest" in verify_run(tmp_path / "run")


def test_a_faulty_backend_heads_the_findings(tmp_path, monkeypatch):
    plain = rwkv7.chunked
    monkeypatch.setattr(rwkv7, "chunked", lambda memory, *more: plain(memory * 0, *more))
    report = inspect_model(out=tmp_path, backend="chunked", dtype="float32")
    assert report["findings"][0].startswith("A check failed: 'Token by token equals all at once'")


def test_a_finished_run_is_kept_and_a_changed_one_refused(tmp_path, table, monkeypatch):
    options = {"out": tmp_path / "run", "dtype": "float32"} | table
    report, before = inspect_model(**options), snapshot(tmp_path / "run")
    monkeypatch.setattr(inspection, "carry_out", None)
    assert json.dumps(inspect_model(**options)) == json.dumps(report)
    for name, value in {
        "prompt": "Other",
        "backend": "reference",
        "dtype": "bfloat16",
        "texts": sample_path("text"),
    }.items():
        with pytest.raises(InputError, match=f"was made with {name} = "):
            inspect_model(**options | {name: value})
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": ["absent.txt"]}, "texts: 'absent.txt' does not exist"),
        ({"texts": sample_path("chains.jsonl")}, "Give text_field"),
        ({"texts": sample_path("chains.jsonl"), "text_field": "cott"}, "Did you mean 'cot'"),
        ({"passages": 0}, "passages must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 2}, "top_p must be"),
        ({"backend": "numba", "dtype": "float16"}, "numba backend needs"),
    ],
)
def test_bad_parameters_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        inspect_model(out=tmp_path, **options)


@given(st.text("ab \n", max_size=80), st.integers(2, 20))
def test_cutting_loses_nothing(text, length):
    pieces = list(cut(io.StringIO(text), length))
    assert "".join(pieces) == text
    assert all(length // 2 < len(piece) <= length for piece in pieces[:-1]) and all(pieces)


def test_every_passage_is_as_likely_to_be_drawn():
    story = [TextFile(sample_path("text/ferry.txt"), "ferry", "ferry", False)]
    drawn = [each.number for seed in range(400) for each in sample_passages(story, None, 2, 1000, seed)[0]]
    assert (torch.tensor(drawn).bincount()[1:] / 400).tolist() == pytest.approx([2 / 6] * 6, abs=0.07)


@pytest.mark.slow
def test_the_command_runs_on_its_defaults_and_shows_text_as_text(tmp_path):
    assert workbench("run", "load_model", "--prompt", "<i>$x$</i>", "--out", tmp_path).returncode == 0
    page, report = (tmp_path / "report.html").read_text(), json.loads((tmp_path / "report.json").read_text())
    assert "&lt;i&gt;$x$" in page and "<i>$x$" not in page
    assert 2 < report["bits_per_byte"] < 3.5 and all(check["passed"] for check in report["checks"])


def test_a_report_of_version_1_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/rwkv7_v1", tmp_path / "v1")
    stored = json.loads((folder / "report/manifest.json").read_text())["details"]
    assert "matches its manifest" in verify_run(folder / "report")
    report = inspect_model(folder / "model", folder / "report", texts=folder / "text.txt", device="cpu")
    fresh = inspect_model(folder / "model", folder / "fresh", texts=folder / "text.txt", device="cpu")
    assert stored.keys() <= report.keys() and report["perplexity"] == fresh["perplexity"]  # the method was revised
