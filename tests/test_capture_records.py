"""What the capture pipeline makes of each kind of record."""

import csv
import json
import shutil

import pytest
import torch
from helpers import assert_routed_as, read_jsonl, samples, write_jsonl
from safetensors.torch import load_file

from analysis_lib.core.errors import InputError
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.capture import capture
from analysis_lib.routing.store import RoutingStore


@pytest.fixture
def run(model_dir, tmp_path):
    def run(records, model=model_dir, **options):
        report = capture(model, write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "run", **options)
        return report, RoutingStore(tmp_path / "run")

    return run


def test_the_samples_are_routed_as_the_plain_model_routes_them(run, model, tokenizer):
    report, store = run(samples(), shard_size=7)
    assert store.sample_ids == [record["idx"] for record in samples()]
    assert (store.layers, store.num_experts, store.top_k, report["shards"]) == ([0, 1, 2, 3], 8, 2, 4)
    for record in samples():
        own, stored = tokenizer(record["cot"], return_offsets_mapping=True), store[record["idx"]]
        assert_routed_as(stored, model, own["input_ids"], prompt=tokenizer.encode(record["prompt"]))
        assert stored.offsets.tolist() == [list(span) for span in own["offset_mapping"]]
        assert stored.text == record["cot"]
    assert report["tokens"] == sum(len(tokenizer.encode(record["cot"])) for record in samples())


def test_each_form_of_chain(run, model, tokenizer):
    letters = [*tokenizer.convert_tokens_to_ids(list("the")), tokenizer.eos_token_id]
    _, store = run(
        [{"steps": ["Add.", "Check."]}, {"idx": 7.5, "token_ids": [9, 8]}, {"cot": "the", "token_ids": letters}]
    )
    assert store.sample_ids == [0, 7.5, 2]
    assert_routed_as(store[0], model, tokenizer.encode("Add.\nCheck."))
    assert_routed_as(store[7.5], model, [9, 8])
    assert_routed_as(store[2], model, letters)


@pytest.mark.parametrize("with_prompt", [True, False])
def test_each_form_of_prompt(run, model, tokenizer, with_prompt):
    question = [{"role": "user", "content": "Why?"}]
    prompts = [
        ({"prompt": "Why? "}, "Why? "),
        ({"prompt": "Why?", "prompt_token_ids": tokenizer.encode("<s>Q: Why?")}, "<s>Q: Why?"),
        ({"messages": question}, "<s>user: Why?\nassistant: "),
        ({"prompt": question}, "<s>user: Why?\nassistant: "),
        ({"messages": [*question, {"role": "assistant", "content": "So it is. Yes."}]}, "<s>user: Why?\nassistant: "),
        ({"prompt": json.dumps(question)}, "<s>user: Why?\nassistant: "),
    ]
    _, store = run([fields | {"cot": "So it is."} for fields, _ in prompts], with_prompt=with_prompt)
    for stored, (_, read) in zip(store.values(), prompts, strict=True):
        assert_routed_as(stored, model, tokenizer.encode("So it is."), tokenizer.encode(read) if with_prompt else ())


def test_only_cot_has_stand_ins(run):
    others = [{"summary": "", "steps": ["Add."]}, {"token_ids": [5]}]
    report, store = run([{"summary": "Four."}, *others], text_field="summary")
    assert (store.sample_ids, report["skipped_by_reason"]) == ([0], {"empty": 2})


def test_a_blank_field_is_an_absent_one(run, model, tokenizer):
    _, store = run([{"cot": "", "token_ids": "[9, 8]"}, {"cot": "So.", "token_ids": []}])
    assert_routed_as(store[0], model, [9, 8])
    assert_routed_as(store[1], model, tokenizer.encode("So."))


def test_the_report_tells_of_padding_and_shows_a_prompt(run):
    report, _ = run([{"idx": "a", "prompt": "Why?", "token_ids": [9, 2, 0, 0]}])
    assert report["left_out"] == ["2 padding tokens left out of the stored ids."]
    assert report["example_prompt"] == {"idx": "a", "ending": "Why?"}


def test_skips_are_listed_counted_and_told(run, tokenizer, tmp_path, capsys):
    skipped = [
        ({"cot": "x = 5", "token_ids": tokenizer.encode("x = 4")}, "token_mismatch"),
        ({"token_ids": [512]}, "token_mismatch"),
        ({"token_ids": [-1]}, "token_mismatch"),
        ({"cot": "So.", "prompt": "Why?", "prompt_token_ids": [40, 41]}, "token_mismatch"),
        ({"cot": " \n"}, "empty"),
        ({"steps": []}, "empty"),
        ({"other": "text"}, "empty"),
        ({"token_ids": [5] * 4097}, "too_long"),
        ({"token_ids": [5] * 4000, "prompt_token_ids": [5] * 97}, "too_long"),
        ({"cot": "cut off \ud83d"}, "invalid_text"),
    ]
    report, store = run([record for record, _ in skipped] + [{"cot": "Fine."}], shard_size=4)

    listed = read_jsonl(tmp_path / "run/skipped.jsonl")
    assert [(row["idx"], row["reason"]) for row in listed] == [(n, reason) for n, (_, reason) in enumerate(skipped)]
    assert store.sample_ids == [10]
    assert report["skipped_by_reason"] == {"token_mismatch": 4, "empty": 3, "too_long": 2, "invalid_text": 1}
    assert "10 records skipped" in capsys.readouterr().err
    assert read_jsonl(tmp_path / "run/records.jsonl")[9] == {"idx": 9, "cot": "cut off \ud83d"}


def test_max_tokens_truncates_the_chain_and_says_how_much(run, model):
    report, store = run([{"token_ids": [7] * 5000, "prompt_token_ids": [3, 4]}, {"token_ids": [8]}], max_tokens=6)
    assert_routed_as(store[0], model, [7] * 6, prompt=[3, 4])
    assert (report["truncated_records"], report["truncated_tokens"], report["tokens"]) == (1, 4994, 7)


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"idx": "a", "cot": "x"}, {"idx": "a", "cot": "y"}], {}, "line 2: duplicate idx 'a'"),
        ([{"idx": 7, "cot": "x"}, {"idx": "7", "cot": "y"}], {}, "duplicate idx"),
        ([{"idx": True, "cot": "x"}], {}, "line 1: idx must be text or a number"),
        ([{"cot": "x"}, {"cot": 5}], {}, "line 2: cot must be text"),
        ([{"token_ids": [1, 2.0]}], {}, "token_ids must be a list of whole numbers"),
        ([{"cot": "x", "messages": [{"from": "human"}]}], {}, "messages must be a list of messages"),
        ([{"musings": "x"}], {}, "no record has the field 'cot'.*'musings'"),
        ([{"reasoning": "x", "token_ids": [5]}], {"text_field": "resoning"}, "Did you mean 'reasoning'"),
        ([{"cot": "x", "token_ids": [5]}], {}, "1 record skipped.*another model's tokenizer"),
        ([], {}, "holds no records"),
        ([{"cot": "x"}], {"shard_size": 0}, "shard_size must be"),
        ([{"cot": "x"}], {"max_tokens": -1}, "max_tokens must be"),
        ([{"cot": "x"}], {"dtype": "float23"}, "Did you mean 'float32'"),
        ([{"cot": "x"}], {"device": "gpu"}, "not a device"),
        ([{"cot": "x"}], {"with_prompt": "false"}, "true or false"),
    ],
)
def test_bad_input_is_found_with_no_weights_and_leaves_nothing(run, model_dir, tmp_path, records, options, message):
    shutil.copytree(model_dir, tmp_path / "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match=message):
        run(records, tmp_path / "no-weights", **options)
    assert [path.name for path in (tmp_path / "run").glob("*") if path.name != ".lock"] == []


def test_a_dense_model_is_refused_from_its_config(run, tmp_path):
    tiny_model("doge", is_moe=False).config.save_pretrained(tmp_path / "dense")
    with pytest.raises(InputError, match="dense"):
        run([{"cot": "x"}], tmp_path / "dense")


def test_nan_weights_store_nothing(run, tmp_path):
    model = tiny_model("granitemoe")
    model.model.layers[2].self_attn.o_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "broken")
    with pytest.raises(InputError, match="finite|NaN"):
        run([{"token_ids": [4, 5]}], tmp_path / "broken")
    assert not list(tmp_path.glob("run/shards/*"))


def test_a_spreadsheet_holds_lists_as_json(model_dir, model, tokenizer, tmp_path):
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [["IDX", "CoT", "Steps"], ["007", "One; two", ""], ["8", "", json.dumps(["a", "b"])]]
        csv.writer(file, delimiter=";").writerows(rows)
    capture(model_dir, tmp_path / "in.csv", tmp_path / "run")
    store = RoutingStore(tmp_path / "run")
    assert_routed_as(store["007"], model, tokenizer.encode("One; two"))
    assert_routed_as(store[8], model, tokenizer.encode("a\nb"))


@pytest.mark.parametrize(("experts", "dtype"), [(256, torch.uint8), (257, torch.int16)])
def test_shards_use_the_smallest_type_and_hold_no_padding(run, tmp_path, experts, dtype):
    model = tiny_model("granitemoe", num_local_experts=experts, num_experts_per_tok=64)
    model.save_pretrained(tmp_path / "wide")
    _, store = run([{"token_ids": list(range(3, 23))}, {"token_ids": [4, 5]}], tmp_path / "wide")

    tensors = load_file(tmp_path / "run/shards/shard_0000.safetensors")
    assert (tensors["topk_ids"].dtype, tensors["topk_gates"].dtype) == (dtype, torch.float16)
    assert tensors["topk_ids"].shape == (22, 4, 64)
    assert store[0].topk_ids.max() == experts - 1


def test_the_samples_are_as_described():
    for record in samples():
        assert record["label_source"] == "model-labelled"
        sentences = [record["cot"][span["start"] : span["end"]] for span in record["spans"]]
        assert " ".join(sentences).split() == record["cot"].split()
    assert {"plan", "compute", "verify", "backtrack"} <= {s["label"] for r in samples() for s in r["spans"]}
