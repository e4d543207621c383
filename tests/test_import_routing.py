"""Replies in the formats of vLLM and SGLang, made from a model's own choices."""

import base64
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from family_check import own_choices
from helpers import ROOT, read_jsonl, samples, snapshot, write_jsonl
from servers import completion, scripted

from analysis_lib.core.errors import InputError
from analysis_lib.generation.pipeline import generate
from analysis_lib.models.tiny import tiny_model, tiny_tokenizer
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.attributing import attribute
from analysis_lib.routing.capture import capture
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.importing import import_routing
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run

MODEL, TOKENIZER = tiny_model("deepseek_v3"), tiny_tokenizer()  # its first layer is dense
TOKENIZER.chat_template = (
    "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    "{% endif %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder with the config and the tokenizer, and no weights."""
    for part in (MODEL.config, TOKENIZER):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "served")
    return folder


def engine_rows(prompt, reply):
    """What an engine records: a row for each token that was read, with zeros in a dense layer."""
    read = torch.tensor(prompt + reply[:-1])
    rows = np.zeros((len(read), 4, 2), np.int64)
    for layer, (ids, _) in own_choices("deepseek_v3", MODEL, read).items():
        rows[:, layer] = ids
    return rows


def npy(rows, dtype=np.uint8):
    np.save(file := io.BytesIO(), rows.astype(dtype))
    return base64.b64encode(file.getvalue()).decode()


def raw(rows):
    return base64.b64encode(rows.astype("<i4").tobytes()).decode()


def reply_in(form, prompt, text, is_cut=False, start=0):
    prompt, ids = TOKENIZER.encode(prompt), TOKENIZER.encode(text) + [2] * (not is_cut)
    rows, ending = engine_rows(prompt, ids)[start:], "length" if is_cut else "stop"
    counts = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
    reasoning, _, content = text.removeprefix("<think>\n").rpartition("\n</think>\n\n")
    chat = {
        "message": {"role": "assistant", "content": content, "reasoning_content": reasoning},
        "finish_reason": ending,
    }
    vllm = {"prompt_token_ids": prompt, "usage": counts}
    if form == "vllm chat":
        return vllm | {"choices": [chat | {"token_ids": ids, "routed_experts": npy(rows)}]}
    if form == "vllm completion":
        choice = {"text": text, "finish_reason": ending, "prompt_token_ids": prompt, "token_ids": ids}
        return {"response": {"body": {"choices": [choice | {"routed_experts": npy(rows, np.uint16)}]}}}
    if form == "vllm 0.21":
        own, apart = rows[len(prompt) - start :], rows[: len(prompt) - start]
        choice = chat | {"token_ids": ids, "routed_experts": own.tolist()}
        return vllm | {"choices": [choice], "prompt_routed_experts": npy(apart)}
    if form == "sglang generate":
        meta = counts | {"finish_reason": {"type": ending}, "routed_experts": raw(rows)}
        request = {"input_ids": prompt} | ({"routed_experts_start_len": start} if start else {})
        return {"text": text, "output_ids": ids, "meta_info": meta, "request": request}
    if form == "sglang chat, ids":
        choice = chat | {"response_token_ids": ids, "prompt_token_ids": prompt}
        return {"choices": [choice], "usage": counts, "sglext": {"routed_experts": raw(rows)}}
    if form == "sglang chat, ids apart":
        return {"choices": [chat], "sglext": {"routed_experts": raw(rows), "input_ids": prompt, "output_ids": [ids]}}
    return {"choices": [chat], "usage": counts, "sglext": {"routed_experts": raw(rows)}}


FORMS = ["vllm chat", "vllm completion", "vllm 0.21", "sglang generate", "sglang chat"]
FORMS += ["sglang chat, ids", "sglang chat, ids apart"]
THINKING = "<think>\nSo 2 + 2 is 4. Wait, check.\n</think>\n\nIt is 4."


@pytest.mark.parametrize("form", FORMS)
def test_each_token_gets_its_own_row(served, tmp_path, form):
    cases = [
        ("What is 2 + 2?", THINKING, False, 0),
        ("And then?", "The sum of the", True, 0),
        ("Why so?", "É 漢", False, 2),
    ]
    report = import_routing(
        write_jsonl(tmp_path / "in.jsonl", [reply_in(form, *each) for each in cases]), served, tmp_path / "run"
    )
    store = RoutingStore(tmp_path / "run")
    assert (store.layers, store.num_experts, store.top_k, store.tensors) == ([1, 2, 3], 8, 2, ["topk_ids"])
    for record, (prompt, text, is_cut, _) in zip(store.values(), cases, strict=True):
        before, ids = TOKENIZER.encode(prompt), TOKENIZER.encode(text)[: -1 if is_cut else None]
        expected = own_choices("deepseek_v3", MODEL, torch.tensor(before + ids))
        assert (record.text, record.token_ids.tolist(), record.topk_gates) == (text, ids, None)
        assert record.topk_ids.tolist() == torch.stack([ids for ids, _ in expected.values()], 1)[len(before) :].tolist()
    said = " ".join(report["findings"])
    assert ("after the first token of the prompt: 1" in said) == (form != "sglang generate")
    assert "no stop token: 1" in said
    assert ("tokenized again" in said) == ("No prompt was saved" in said) == (form == "sglang chat")
    verify_run(tmp_path / "run")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["vllm chat", "sglang generate"])
def test_routing_and_steering_find_what_they_do_in_a_capture(served, tmp_path, form):
    chains, model = samples(12), shutil.copytree(served, tmp_path / "model")
    MODEL.save_pretrained(model)
    rows = [{n: each[n] for n in ("idx", "spans")} | reply_in(form, each["prompt"], each["cot"]) for each in chains]
    import_routing(write_jsonl(tmp_path / "in.jsonl", rows), served, tmp_path / "imported/store", shard_size=5)
    ids = [each | {"token_ids": TOKENIZER.encode(each["cot"])} for each in chains]
    capture(model, write_jsonl(tmp_path / "chains.jsonl", ids), tmp_path / "captured/store")
    found = []
    for run in (tmp_path / "imported", tmp_path / "captured"):
        analyse_routing(
            run / "store", out=run / "routing", holdout=0.3, report=run.name == "imported" and form == FORMS[0]
        )
        options = {"label": "restate", "model": model, "max_tokens": 40}
        steered = steer_specialists(run / "routing", run / "steer", experts="2:1", controls=3, generations=0, **options)
        effects = attribute(run / "routing", run / "attribute", target="likelihood", candidates=0, **options)["top"]
        own = [row for row in steered["changes"] if row["condition"] == "specialists"]
        found.append((read_analysis(run / "routing").tables["specialists"].to_dicts(), own, effects))
    assert found[0] == found[1] and found[0][0]
    assert read_analysis(tmp_path / "imported/routing").tables["load"]["gate_share"].is_null().all()

    banned = steer_specialists(tmp_path / "imported/routing", tmp_path / "ban", experts="2:1", mode="ban", **options)
    assert any("same layers and like load" in line for line in banned["findings"])

    tiny_model("deepseek_v3", seed=1).save_pretrained(model)
    with pytest.raises(InputError, match="of the choices stored"):
        attribute(tmp_path / "imported/routing", tmp_path / "other", target="likelihood", **options)


def changed(rows, place, value):
    rows = rows.copy()
    rows[place] = value
    return rows


class Loud:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


FAULTS = {
    "call for 4 and 3": lambda rows: npy(np.concatenate([rows, rows[:1]])),
    "has 2 rows": lambda rows: npy(rows[:2]),
    "has 4 layers with 2 slots": lambda rows: npy(rows[:, 1:]),
    "no rows of 4 layers": lambda rows: raw(rows[:, 1:]),
    "float32": lambda rows: npy(rows, np.float32),
    "Python objects": lambda rows: npy(np.array([Loud()]), object),
    "bytes": lambda rows: base64.b64encode(pickle.dumps(Loud())).decode(),
    "no array in base64": lambda rows: npy(rows)[:-24],
    "no array": lambda rows: {"a": 1},
    "layer 0, which the model's config has as dense": lambda rows: npy(changed(rows, (-1, 0, 0), 3)),
    "ids from 0 to 8": lambda rows: npy(changed(rows, (-1, 1), [0, 8])),
    "ids from -1": lambda rows: raw(changed(rows, -1, -1) * [[0], [1], [1], [1]]),
    r"\[0, 0\] for token 2": lambda rows: npy(changed(rows, -1, 0)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_routing_that_does_not_fit_is_refused_by_name(served, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    prompt, ids = [5, 6, 7, 8], [50, 51, 52, 2]
    choice = {"token_ids": ids, "routed_experts": FAULTS[message](engine_rows(prompt, ids))}
    rows = [reply_in("vllm chat", "a", "b"), {"id": "cmpl-7", "prompt_token_ids": prompt, "choices": [choice]}]
    with pytest.raises(InputError, match=f"line 2, reply 'cmpl-7': .*{message}"):
        import_routing(write_jsonl(tmp_path / "in.jsonl", rows), served, tmp_path / "run")
    assert not Path("unpickled").exists() and not (tmp_path / "run/shards").exists()


def all_but_last(row):
    return raw(engine_rows(row["request"]["input_ids"], row["output_ids"])[:-1])


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("vllm chat", lambda row: row["choices"][0]["token_ids"].pop(), "completion_tokens is"),
        ("vllm chat", lambda row: row.update(request={"routed_experts_prompt_start": 1}), "call for"),
        ("sglang generate", lambda row: row["meta_info"].update(routed_experts=all_but_last(row)), "save that too"),
        ("vllm chat", lambda row: row["choices"][0]["message"].update(content="Another"), "do not spell its text"),
        ("vllm chat", lambda row: row["choices"][0].pop("routed_experts"), "--enable-return-routed-experts"),
        ("vllm 0.21", lambda row: row["choices"][0]["routed_experts"].pop(), "call for"),
        ("sglang chat", lambda row: row["choices"].append(row["choices"][0]), "one choice in each request"),
        ("sglang chat", lambda row: row.pop("usage"), "return_token_ids"),
        ("sglang chat", lambda row: row.pop("choices"), "neither choices nor meta_info"),
        ("vllm completion", lambda row: row.update(response=str(row["response"])), "response is not JSON"),
    ],
)
def test_a_reply_that_contradicts_itself_is_refused(served, tmp_path, form, change, message):
    change(row := reply_in(form, "What is it?", "The sum of the two"))
    with pytest.raises(InputError, match=message):
        import_routing(write_jsonl(tmp_path / "in.jsonl", [row]), served, tmp_path / "run")


def test_choices_failures_repeats_and_replies_added_later(served, tmp_path):
    first, second, unusual = (reply_in("vllm chat", "Why?", text) for text in ("One way", "Another", "No"))
    del unusual["choices"][0]["routed_experts"]
    both = first | {"id": "a", "choices": first["choices"] + second["choices"], "usage": {"completion_tokens": 99}}
    retokenized = reply_in("sglang chat", "Why?", "The sum")
    retokenized["choices"][0]["message"]["content"] += " of the"
    rows = [both, both, {"custom_id": "b", "response": None, "error": {"message": "busy"}}, unusual, retokenized]
    path, out = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "run"
    assert import_routing(path, served, out)["skipped"] == 3 and RoutingStore(out).sample_ids == ["a/0", "a/1"]
    skipped = [(each["idx"], each["reason"]) for each in read_jsonl(out / "skipped.jsonl")]
    assert skipped == [("b", "failed_request"), (3, "no_routing"), (4, "token_mismatch")]

    before = snapshot(out, "*.json*")
    import_routing(path, served, out)
    assert snapshot(out, "*.json*") == before and "imported already" in (out / "run.log").read_text()
    assert import_routing(write_jsonl(path, [*rows, second]), served, out)["records"] == 3
    with pytest.raises(InputError, match="is not what .* captured"):
        import_routing(write_jsonl(path, [second]), served, out)
    assert len(RoutingStore(out)) == 3


def test_white_space_that_a_server_leaves_around_reasoning_is_kept(served, tmp_path):
    row = reply_in("sglang chat", "Why?", text := "<think>\nSo it is.\n\n</think>\nIt is 4.")
    row["choices"][0]["message"] = {"reasoning_content": "\nSo it is.\n\n", "content": "\nIt is 4."}
    import_routing(write_jsonl(tmp_path / "in.jsonl", [row]), served, tmp_path / "run")
    assert RoutingStore(tmp_path / "run")[0].token_ids.tolist() == TOKENIZER.encode(text)
    assert read_jsonl(tmp_path / "run/records.jsonl")[0]["retokenized"]


def test_endings_wrapped_errors_and_lists_of_samples(served, tmp_path):
    rows = [{"idx": n, "response": each} for n, each in enumerate([{"error": {"message": "no"}}, {"object": "error"}])]
    for ending in ("abort", "repetition", "tool_calls"):
        row = reply_in("vllm chat", "Why?", "Hi <tool_call>f</tool_call> then", is_cut=ending != "tool_calls")
        row["choices"][0]["finish_reason"] = ending
        rows.append(row | {"idx": ending})
    rows[-1]["choices"][0]["message"]["content"] = "Hi then"
    rows.append({"idx": "n", "response": [reply_in("sglang generate", "Why?", text) for text in ("One", "Other")]})
    import_routing(write_jsonl(tmp_path / "in.jsonl", rows), served, out := tmp_path / "run")
    skipped = {each["idx"]: each["reason"] for each in read_jsonl(out / "skipped.jsonl")}
    assert skipped == {0: "failed_request", 1: "failed_request", "abort": "unusable_reply"}
    kept = {each["idx"]: each["finish_reason"] for each in read_jsonl(out / "records.jsonl")}
    assert kept == {"repetition": "length", "tool_calls": "stop", "n/0": "stop", "n/1": "stop"}
    assert RoutingStore(out)["n/1"].text == "Other"


def test_the_first_version_of_the_format_opens():
    folder = ROOT / "tests/fixtures/routing_import_v1"
    verify_run(folder)
    record = RoutingStore(folder)["a"]
    assert (record.token_ids.tolist(), record.topk_ids[:, 0].tolist()) == ([40, 41], [[2, 3], [4, 5]])


def ask(tmp_path, server, **options):
    problems = write_jsonl(tmp_path / "problems.jsonl", [{"question": f"Is it {n}?", "answer": "4"} for n in range(3)])
    return generate(problems=problems, out=tmp_path / "run", endpoint=server.url, **options)


@pytest.mark.parametrize("form", ["vllm chat", "sglang chat"])
def test_generate_asks_an_endpoint_for_routing_and_stores_it_as_an_import(served, tmp_path, form):
    def reply(text, tries):
        return (200, reply_in(form, text, THINKING, is_cut="1" in text), {}) if "2" not in text else completion("4")

    with scripted(reply) as server:
        with pytest.raises(InputError, match="as served_model"):
            ask(tmp_path, server, model=tmp_path / "an alias", concurrency=1)
        for limit in (1, 3):
            report = ask(tmp_path, server, model=tmp_path / "an alias", served_model=served, limit=limit)
    assert all(each["return_token_ids"] and each["return_routed_experts"] for each in server.seen)
    assert (report["samples"], report["routed_samples"], report["accuracy"]) == (3, 2, 1)
    assert any("The others came with none" in line for line in report["findings"])
    assert any("no token ids for 2 samples" in line for line in report["findings"]) == (form == "sglang chat")
    replies = write_jsonl(tmp_path / "in.jsonl", [reply(f"Is it {n}?", 0)[1] for n in range(2)])
    import_routing(replies, served, tmp_path / "imported")
    for own, other in zip(*(RoutingStore(tmp_path / name).values() for name in ("run", "imported")), strict=True):
        assert own.topk_ids.equal(other.topk_ids) and own.token_ids.equal(other.token_ids)
    verify_run(tmp_path / "run")
    with pytest.warns():
        assert analyse_routing(tmp_path / "run", out=tmp_path / "routing", patterns={"doubt": "Wait"})["status"]


def test_generate_refuses_routing_that_lacks_rows(served, tmp_path):
    reply = 200, reply_in("vllm chat", "Is it so?", THINKING, start=1), {}
    with scripted(lambda *_: reply) as server, pytest.raises(InputError, match="call for"):
        ask(tmp_path, server, model=served)


def test_a_server_that_refuses_to_be_asked_for_routing_is_not_asked_again(tmp_path):
    def reply(text, tries):
        refusal = 422, {"detail": "Unexpected fields in the request: {'return_token_ids'}"}, {}
        return refusal if "return_token_ids" in server.seen[-1] else completion("4")

    with scripted(reply) as server:
        report = ask(tmp_path, server, concurrency=1)
    assert (report["samples"], report["routed_samples"], len(server.seen)) == (3, None, 4)
    assert json.loads((tmp_path / "run/manifest.json").read_text())["status"] == "complete"
