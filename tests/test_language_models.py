"""The two small architectures, their losses and their exports, against plain references."""

import math
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import read_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import edit_manifest, windows_of
from torch.nn import functional
from trainings import MOE, TRAIN, VALIDATION, VOCABULARY, config_of, load, small_store
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

from analysis_lib.corpus.store import open_store
from analysis_lib.models.cpu import matmul as products
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.packing import pack
from analysis_lib.models.tiny_gpt import TinyGPTConfig, TinyGPTForCausalLM
from analysis_lib.models.tiny_moe import moe_pass, new_tiny_moe
from analysis_lib.routing.capture import capture
from analysis_lib.routing.store import RoutingStore
from analysis_lib.training import gpt_report as baselines
from analysis_lib.training.exporting import export_model
from analysis_lib.training.gpt import run, train_gpt
from analysis_lib.training.gpt_task import head_loss

SIZES = {"vocab_size": 30, "context_length": 9, "d_model": 12, "n_heads": 3, "n_layers": 2, "d_ff": 10}


def reference_logits(weights, ids, heads):
    """tiny_gpt_v2 by its definition, a token and a head at a time, in float64."""
    w = {name: tensor.double().numpy() for name, tensor in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    x = w["token_embedding.weight"][ids] + w["position_embedding.weight"][: len(ids)]
    for b in sorted({name.rsplit(".", 2)[0] for name in w if name.startswith("blocks")}):
        q, k, v = np.split(norm(x, f"{b}.attention_norm") @ w[f"{b}.query_key_value.weight"].T, 3, axis=1)
        mixed = np.zeros_like(x)
        for head in np.split(np.arange(x.shape[1]), heads):
            for t in range(len(ids)):
                scores = np.exp(k[: t + 1, head] @ q[t, head] / math.sqrt(len(head)))
                mixed[t, head] = scores / scores.sum() @ v[: t + 1, head]
        x = x + mixed @ w[f"{b}.attention_output.weight"].T
        gate, up = (norm(x, f"{b}.mlp_norm") @ w[f"{b}.{name}.weight"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{b}.down.weight"].T
    return norm(x, "norm") @ w["token_embedding.weight"].T


def scrambled(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(std=0.4)
    return model.eval()


@torch.no_grad()
def test_the_dense_model_is_its_definition_with_any_padding_and_a_cache():
    model, ids = scrambled(TinyGPTForCausalLM(TinyGPTConfig(**SIZES, dropout=0.5))), [2, 9, 4, 4, 17, 29, 5]
    expected = reference_logits(model.state_dict(), ids, 3)
    padded = torch.tensor([[0, 0, 0, *ids], [*ids, 0, 0, 0]])  # wider than the context, which the text fits
    logits = model(padded, attention_mask=padded != 0).logits
    start = model(torch.tensor([ids[:3]]), use_cache=True)
    in_parts = torch.cat([start.logits, model(torch.tensor([ids[3:]]), cache=start.cache).logits], dim=1)
    for found in (model(torch.tensor([ids])).logits[0], logits[0, 3:], logits[1, :7], in_parts[0]):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    embedded = model(
        inputs_embeds=model.get_input_embeddings()(torch.tensor([ids])), position_ids=torch.arange(7)[None]
    )
    np.testing.assert_allclose(embedded.logits[0], expected, atol=1e-5)
    assert [model.generate(torch.tensor([ids]), min_new_tokens=n, max_new_tokens=n).shape[1] for n in (1, 9)] == [8, 10]
    loss = functional.cross_entropy(torch.tensor(expected[:-1]), torch.tensor(ids[1:]))
    assert model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() == pytest.approx(loss.item(), abs=1e-5)


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 80), st.booleans())
def test_the_chunked_loss_is_torchs(count, rows, onednn):
    torch.manual_seed(count)
    inputs, labels = [torch.randn(n, 6, requires_grad=True) for n in (count, 11)], torch.randint(11, (count,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_onednn_is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
        ours = head_loss(*inputs, labels, rows) / count
    theirs = functional.cross_entropy(inputs[0] @ inputs[1].T, labels)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, inputs)) for loss in (ours, theirs)))


@pytest.mark.parametrize(("top_k", "onednn"), [(1, False), (2, False), (2, True)])
def test_the_moes_pass_is_transformers_own_a_sequence_at_a_time(top_k, onednn, monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
    model = scrambled(new_tiny_moe(SIZES | {"n_experts": 16, "top_k": top_k, "balance_weight": 1.0}, 2, 3))
    ids, weights = torch.tensor([[2, 5, 6, 0, 0, 0], [2, 7, 8, 9, 10, 7], [2, 4, 0, 0, 0, 0]]), list(model.parameters())
    with products.fast_products() if onednn else nullcontext():
        hidden, balance = moe_pass(model, ids, packing := pack((ids != 0).sum(1), overhead=2), 0.5)
    ours = hidden[packing.real].sin().sum() + balance

    theirs = 0
    for row in ids:
        output = model.model(row[row != 0][None], output_router_logits=True)
        layers = [load_balancing_loss_func((logits,), 16, top_k) / top_k for logits in output.router_logits]
        theirs = theirs + output.last_hidden_state.sin().sum() + sum(layers) / len(layers)
    results = [(loss, torch.autograd.grad(loss, weights)) for loss in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not moe_pass(model.train(), ids, packing, 0.5)[0].equal(moe_pass(model, ids, packing, 0.5)[0])


def test_the_baselines_are_their_definitions(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_BLOCK", 5)
    train, held = ([pair for s in split for pair in zip(s, s[1:], strict=False)] for split in (TRAIN, VALIDATION))
    pairs, firsts, seconds = Counter(train), Counter(a for a, _ in train), Counter(b for _, b in train)

    def bigram(a, b):
        novel = (sum(y == b for _, y in pairs) + 1) / (len(pairs) + VOCABULARY)
        return (max(pairs[a, b] - 0.75, 0) + 0.75 * sum(x == a for x, _ in pairs) * novel) / firsts[a]

    found = baselines.count_baselines(store := open_store(small_store(tmp_path)))
    unigram = [(seconds[b] + 1) / (len(train) + VOCABULARY) for _, b in held]
    assert found["unigram"]["loss"] == pytest.approx(-np.log(unigram).mean())
    assert found["bigram"]["loss"] == pytest.approx(-np.log([bigram(*pair) for pair in held]).mean())
    monkeypatch.setattr(baselines, "MOST_PAIRS", len(train) // 2 + 1)
    counted = sum(len(sentence) - 1 for number, sentence in enumerate(TRAIN) if number // 5 % 2 == 0)
    assert baselines.count_baselines(store)["bigram"]["counted_pairs"] == counted


@torch.no_grad()
def validation_loss(model):
    windows = windows_of(VALIDATION, 12)
    logits = torch.cat([model(torch.tensor([window["input_ids"]])).logits[0] for window in windows])
    return functional.cross_entropy(logits, torch.tensor([label for w in windows for label in w["labels"]])).item()


@pytest.mark.parametrize("architecture", [{}, MOE], ids=["dense", "moe"])
def test_the_report_has_the_exports_losses_on_uncropped_text(tmp_path, architecture):
    store, out = small_store(tmp_path / "store", TRAIN[:4]), tmp_path / "run"  # so few that it overfits
    edit_manifest(store, lambda manifest: manifest["splits"]["validation"].update(characters=500))
    report = run(config_of(store, out, architecture, epochs=40, eval_batches=0, learning_rate=0.05, checkpoint_every=0))
    export_model(out / "best.pt", tmp_path / "best")
    last, best = report["full_validation"].values()
    for found, folder in ((last, out / "model"), (best, tmp_path / "best")):
        loss, pairs = validation_loss(AutoModelForCausalLM.from_pretrained(folder)), sum(len(s) - 1 for s in VALIDATION)
        expected = {"prediction_pairs": pairs, "loss": loss, "perplexity": math.exp(loss), "step": found["step"]}
        assert found == pytest.approx(expected | {"bits_per_character": loss * pairs / 500 / math.log(2)}, rel=1e-5)
    curve = {
        row["step"]: row["validation_loss"] for row in read_jsonl(out / "metrics.jsonl") if "validation_loss" in row
    }
    assert best["step"] == min(curve, key=curve.get) == load(out / "best.pt")["step"] < last["step"]
    assert not (out / "model/tokenizer.json").exists()


def test_the_default_sizes_have_the_documented_parameters(tmp_path):
    config = {"token_dir": small_store(tmp_path / "store"), "output_dir": tmp_path, "model": {"vocab_size": 16_384}}
    assert run(config | {"training": {"max_steps": 1, "batch_size": 2, "device": "cpu"}})["parameters"] == 12_537_920


def test_a_moe_loads_with_no_code_of_ours_and_goes_into_capture(tmp_path):
    train_gpt(out=tmp_path / "run", architecture="tiny_moe", training={"max_steps": 3, "device": "cpu"})
    folder, text = tmp_path / "run/model", "Two </s> 鶴."
    model, tokenizer = load_model_and_tokenizer(folder, device="cpu")
    torch.testing.assert_close(model.state_dict(), load(tmp_path / "run/last.pt")["model"], rtol=0, atol=0)
    ids = tokenizer(text)["input_ids"]
    assert ids == AutoTokenizer.from_pretrained(tmp_path / "run/tokenize/tokens")(text)["input_ids"]
    assert ids[0] == 2 and 3 not in ids and tokenizer.decode(ids[1:]) == text
    program = "import sys, transformers as t; print(type(t.AutoModelForCausalLM.from_pretrained(sys.argv[1])).__name__)"
    assert subprocess.check_output([sys.executable, "-c", program, folder], text=True) == "OlmoeForCausalLM\n"

    report = capture(folder, out=tmp_path / "capture", device="cpu", with_prompt=False)
    lengths = [len(record.token_ids) for record in RoutingStore(tmp_path / "capture").values()]
    assert (len(lengths), report["top_k"], report["num_experts"]) == (24, 2, 8)
    assert report["tokens_beyond_training"] == sum(max(0, length - 64) for length in lengths) > 0
