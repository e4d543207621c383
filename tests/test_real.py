"""A real model, public data and a real browser."""

import os
import shutil

import pytest
import torch
from helpers import GRANITE, granite_routing, read_jsonl, samples, workbench, write_jsonl
from playwright.sync_api import sync_playwright
from test_named_tensors import BOTH, granite_extras
from transformers import AutoModelForCausalLM, AutoTokenizer

from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.store import RoutingStore

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def granite_tokenizer():
    return AutoTokenizer.from_pretrained(GRANITE)


def test_granite_is_packed_and_routes_as_the_plain_model(granite_tokenizer, tmp_path):
    chosen = [samples()[1], samples()[9], samples()[23]]
    report = capture(
        GRANITE, write_jsonl(tmp_path / "in.jsonl", chosen), tmp_path / "run", dtype="float32", record=BOTH
    )
    store = RoutingStore(tmp_path / "run")
    assert (report["layout"], len(report["revision"])) == ("packed", 40)
    assert (store.layers, store.num_experts, store.top_k) == (list(range(24)), 32, 8)

    model, same = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), []
    for record in chosen:
        prompt, chain = (granite_tokenizer.encode(record[field]) for field in ("prompt", "cot"))
        expected = granite_routing(model, prompt + chain)[0][len(prompt) :]
        same.append((store[record["idx"]].topk_ids.sort().values == expected.sort().values).all(dim=-1))
    assert torch.cat(same).float().mean() >= 0.9995  # room for one near tie, and the layers after it
    last = store[record["idx"]]
    logits, norms = (each[len(prompt) :] for each in granite_extras(model, torch.tensor(prompt + chain)))
    assert torch.isclose(last.router_logits, logits, atol=1e-3, rtol=1e-3).float().mean() > 0.99
    assert torch.isclose(last.expert_norms, norms.gather(2, last.topk_ids.long()), rtol=1e-3).float().mean() > 0.99

    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    arguments = ["--records", tmp_path / "in.jsonl", "--max-tokens", 4, "--out", tmp_path / "offline"]
    del model
    assert workbench("run", "capture", *arguments, env=offline).returncode == 0


@pytest.mark.parametrize(
    ("file", "records", "text", "labels"),
    [
        ("thought_anchors_math.jsonl", 40, lambda record: record["cot"], 8),
        ("bigbench_mistake_multistep_arithmetic.jsonl", 300, lambda record: "\n".join(record["steps"]), 3),
    ],
)
def test_public_chains_go_in_as_they_are(public_data, granite_tokenizer, tmp_path, file, records, text, labels):
    tiny_model("granitemoe", vocab_size=49155, max_position_embeddings=131072).save_pretrained(tmp_path / "model")
    granite_tokenizer.save_pretrained(tmp_path / "model")
    report = capture(tmp_path / "model", public_data / "cots" / file, tmp_path / "run")
    assert (report["records"], report["skipped"]) == (records, 0)
    for stored, record in zip(
        RoutingStore(tmp_path / "run").values(), read_jsonl(public_data / "cots" / file), strict=True
    ):
        assert stored.token_ids.tolist() == granite_tokenizer.encode(text(record))
        assert stored.offsets[-1, 1] == len(text(record))
    analysed = analyse_routing(
        tmp_path / "run", out=tmp_path / "routing", group_field="problem_id" if labels == 8 else None
    )
    assert (len(analysed["labels"]), analysed["notes"]) == (labels, [])


def test_steering_granite_finds_its_model_from_the_shipped_capture(tmp_path):
    report = steer_specialists(
        out=tmp_path, label="restate", by="risk_difference", controls=3, max_tokens=12, generations=1, new_tokens=2
    )
    assert (report["model"], report["groups"]) == (GRANITE, 8)
    assert 0 < abs(report["changes"][0]["loss_change"]) < 1 < report["label_loss"] < 6


def test_the_report_shows_text_as_text_and_makes_no_request(model_dir, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on PATH")
    text = "<script>alert(1)</script> costs $5 or $6 &amp; 鶴 🙂"
    records = write_jsonl(tmp_path / "in.jsonl", [{"cot": text}])
    assert (
        workbench("run", "capture", "--model", model_dir, "--records", records, "--out", tmp_path / "run").returncode
        == 0
    )

    address, requests = (tmp_path / "run/report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        assert text in page.inner_text("main")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True, True]
    assert [url for url in requests if not url.startswith("data:")] == [address]
