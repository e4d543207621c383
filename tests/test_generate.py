"""The `generate` pipeline with a model on this machine."""

import json
import shutil
from itertools import combinations

import pytest
import torch
from helpers import ROOT, assert_routed_as, read_jsonl, snapshot, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.journal import Journal
from analysis_lib.generation.accuracy import pass_at
from analysis_lib.generation.pipeline import generate
from analysis_lib.models.decoding.loop import Writer
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run

PROBLEMS = [{"id": f"p{n}", "question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(8)]
SMALL = {"max_new_tokens": 12, "temperature": 1.0, "device": "cpu"}


@pytest.fixture(scope="module")
def talker(tmp_path_factory, model, tokenizer):
    """The tiny model, with so many stop tokens that its replies have different lengths."""
    folder = tmp_path_factory.mktemp("talker")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1, 2, *range(300, 330)]}))
    return folder


@pytest.fixture
def problems(tmp_path):
    return write_jsonl(tmp_path / "problems.jsonl", PROBLEMS)


def texts(folder):
    return {record["idx"]: record["token_ids"] for record in read_jsonl(folder / "records.jsonl")}


def test_the_folder_is_a_capture_of_its_records(talker, model, tokenizer, problems, tmp_path):
    generate(talker, problems, tmp_path / "run", samples=8, batch_size=5, record=["router_logits"], **SMALL)
    capture(talker, tmp_path / "run", tmp_path / "after", record="router_logits", device="cpu")
    records, (store, after) = (
        read_jsonl(tmp_path / "run/records.jsonl"),
        (RoutingStore(tmp_path / n) for n in ("run", "after")),
    )
    verify_run(tmp_path / "run")

    assert store.sample_ids == after.sample_ids == [each["idx"] for each in records if each["token_ids"]]
    assert {each["finish_reason"] for each in records} == {"stop", "length"}
    for record in records:
        assert tokenizer.decode(record["prompt_token_ids"]).endswith("?\nassistant: ")
        assert record["cot"] == tokenizer.decode(record["token_ids"])
        assert (record["finish_reason"] == "length") == (record["is_correct"] is None) == (record["tokens"] == 12)
        if record["token_ids"]:
            own, other = store[record["idx"]], after[record["idx"]]
            assert_routed_as(own, model, record["token_ids"], record["prompt_token_ids"])
            assert own.offsets.equal(other.offsets)
            torch.testing.assert_close(own.router_logits, other.router_logits, atol=1e-3, rtol=0)


def test_no_token_goes_through_the_model_twice(talker, problems, tmp_path, monkeypatch):
    monkeypatch.setattr("analysis_lib.generation.local.CaptureEngine", None)
    assert generate(talker, problems, tmp_path / "run", **SMALL)["routed_samples"] > 5


def test_a_sample_is_the_same_however_the_run_came_to_it(talker, problems, tmp_path):
    generate(talker, problems, tmp_path / "whole", samples=3, **SMALL)
    some = write_jsonl(tmp_path / "some.jsonl", PROBLEMS[::-3])
    generate(talker, some, tmp_path / "grown", samples=2, batch_size=1, **SMALL)
    before = texts(tmp_path / "grown")
    generate(talker, problems, tmp_path / "grown", samples=3, batch_size=4, **SMALL)
    assert texts(tmp_path / "grown") == texts(tmp_path / "whole") and list(texts(tmp_path / "grown"))[:6] == list(
        before
    )
    whole, grown = RoutingStore(tmp_path / "whole"), RoutingStore(tmp_path / "grown")
    assert all(whole[idx].topk_ids.equal(grown[idx].topk_ids) for idx in whole)

    generate(talker, problems, tmp_path / "other", samples=3, seed=1, **SMALL)
    assert sum(ids == texts(tmp_path / "whole")[idx] for idx, ids in texts(tmp_path / "other").items()) < 2


def test_a_stop_loses_only_unfinished_samples(talker, problems, tmp_path, monkeypatch):
    add, write, asked = Journal.add, Writer.write, []

    def add_then_stop(journal, *entry):
        add(journal, *entry)
        if len(journal) == 5 and len(asked) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", add_then_stop)
    monkeypatch.setattr(Writer, "write", lambda w, each, *a, **k: asked.append(len(each)) or write(w, each, *a, **k))
    with pytest.raises(KeyboardInterrupt):
        generate(talker, problems, tmp_path / "run", **SMALL)
    generate(talker, problems, tmp_path / "run", **SMALL)
    finished = snapshot(tmp_path / "run")
    generate(talker, problems, tmp_path / "run", **SMALL)
    assert asked == [8, 3] and snapshot(tmp_path / "run") == finished and "unfinished.jsonl" not in finished

    write_jsonl(problems, [each | {"answer": 1} for each in PROBLEMS])
    (tmp_path / "run/shards/shard_0000.safetensors").write_bytes(b"")
    generate(talker, problems, tmp_path / "run", **SMALL)
    verify_run(tmp_path / "run")
    assert asked == [8, 3] and {each["reference"] for each in read_jsonl(tmp_path / "run/records.jsonl")} == {"1"}


def test_samples_are_never_lost_to_a_change(talker, problems, tmp_path):
    run = tmp_path / "run"
    generate(talker, problems, run, limit=3, **SMALL)
    other = write_jsonl(tmp_path / "other.jsonl", [PROBLEMS[0] | {"question": "Why?"}, *PROBLEMS[1:]])
    with (run / "records.jsonl").open("a") as file:
        before = snapshot(run)
        for change, message in [
            ({"limit": 2}, "has 1 sample .* leaves out"),
            ({"problems": other}, "problem of the sample p0/0 is not the one"),
            ({"top_p": 0.5}, "made with top_p = 0.95"),
        ]:
            with pytest.raises(InputError, match=message):
                generate(**{"model": talker, "problems": problems, "out": run, "limit": 3} | SMALL | change)
        assert snapshot(run) == before
        file.write("\n")
    with pytest.raises(InputError, match="has been edited, and is the only copy"):
        generate(talker, problems, run, limit=3, **SMALL)


def test_conditions_give_routing_pairs_without_their_forced_words(model_dir, model, tokenizer, problems, tmp_path):
    conditions = {"plain": "", "terse": "Be brief.", "doubt": {"prefill": "Wait, let me"}}
    generate(model_dir, problems, tmp_path / "run", conditions=conditions, **SMALL)
    plain, terse, doubt = read_jsonl(tmp_path / "run/records.jsonl")[:3]
    assert "Be brief." in tokenizer.decode(terse["prompt_token_ids"]) and doubt["cot"].startswith("Wait, let me")
    assert plain["prompt_token_ids"] == doubt["prompt_token_ids"] and doubt["idx"] == "p0/doubt/0"

    forced = len(tokenizer.encode("Wait, let me"))
    read = doubt["prompt_token_ids"] + doubt["token_ids"][:forced]
    assert_routed_as(RoutingStore(tmp_path / "run")["p0/doubt/0"], model, doubt["token_ids"][forced:], read)
    report = analyse_routing(tmp_path / "run", out=tmp_path / "routing", label_field="condition")
    assert report["groups"] == 8 and set(read_analysis(tmp_path / "routing").tables["labels"]["design"]) == {"paired"}


def test_a_family_that_goes_through_generate_says_so_and_is_captured(tokenizer, problems, tmp_path, capsys):
    tiny_model("jamba").save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    report = generate(tmp_path / "model", problems, tmp_path / "run", limit=2, **SMALL)
    assert "transformers' generate" in capsys.readouterr().err and "recorded afterwards" in str(report["findings"])
    assert {idx: each.token_ids.tolist() for idx, each in RoutingStore(tmp_path / "run").items()} == texts(
        tmp_path / "run"
    )


def test_a_model_without_experts_has_records_and_no_routing(problems, tmp_path):
    assert generate(sample_path("rwkv7"), problems, tmp_path / "run", limit=2, **SMALL)["samples"] == 2
    verify_run(tmp_path / "run")
    with pytest.raises(InputError, match="has no routing: .* a model without experts"):
        RoutingStore(tmp_path / "run")


def test_the_context_cuts_a_reply_off_or_skips_its_problem(tokenizer, tmp_path):
    tiny_model("granitemoe", max_position_embeddings=24).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    problems = write_jsonl(tmp_path / "problems.jsonl", [{"question": "Why?"}, {"question": "Why? " * 30}])
    report = generate(tmp_path / "model", problems, tmp_path / "run", temperature=0)
    (record,) = read_jsonl(tmp_path / "run/records.jsonl")
    assert len(record["prompt_token_ids"] + record["token_ids"]) == 24 and report["skipped"] == {"too_long": 1}


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for k in (1, 2, 5):
        subsets = list(combinations([True, True, False, False, False, False, False], k))
        assert pass_at(k, 7, 2) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_version_1_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/generation_v1", tmp_path / "run")
    verify_run(folder)
    assert {idx: each.token_ids.tolist() for idx, each in RoutingStore(folder).items()} == texts(folder) != {}
