"""Padding is not reasoning. The reference is always the same record, written without it."""

import json
from datetime import datetime

import pytest
from helpers import assert_routed_as, snapshot, write_jsonl

from analysis_lib.chains import encoding
from analysis_lib.chains.encoding import Encoder, Skip
from analysis_lib.chains.records import Record
from analysis_lib.core.errors import InputError
from analysis_lib.models.tiny import tiny_tokenizer
from analysis_lib.routing.capture import capture
from analysis_lib.routing.engine import capturing
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run

PROMPT, CHAIN = "How many?\n", "Add them. So four."


def encode(tokenizer, **fields):
    return Encoder(tokenizer, 600, None, datetime(2020, 2, 3)).encode(Record(0, 0, "line 1", {}, **fields))


@pytest.mark.parametrize("form", ["text", "ids", "both", "padded ids", "padded text"])
@pytest.mark.parametrize("own_pad", ["<pad>", "</s>", None])
@pytest.mark.parametrize(
    ("pad", "end"), [("<pad>", "</s>"), ("<pad>", ""), ("</s>", "</s>"), ("<x>", "</s>"), ("</s>", "<|eot_id|>")]
)
def test_a_padded_record_is_read_as_the_bare_one(form, own_pad, pad, end):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<x>", "<|eot_id|>"]})
    tokenizer.pad_token = own_pad
    bare, padded = (PROMPT, CHAIN + end), (pad * 3 + PROMPT, pad * 2 + CHAIN + end + pad * 4)
    texts = {"ids": (None, None), "padded ids": bare}.get(form, padded)
    ids = (None, None) if form == "text" else map(tokenizer.encode, bare if form == "padded text" else padded)
    names = ("prompt", "text", "prompt_token_ids", "token_ids")
    chain = encode(tokenizer, **dict(zip(names, (*texts, *ids), strict=True)))

    assert [chain.prompt_ids, chain.token_ids, chain.padding_tokens] == [*map(tokenizer.encode, bare), 9]
    assert texts[1] in (None, chain.text)
    assert "".join(chain.text[start:stop] for start, stop in chain.offsets) == CHAIN + end


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(
    ("end", "filler"),
    [("<|end_of_text|>",) * 2, ("<|im_end|>", "<|endoftext|>"), ("", "[PAD]"), ("<｜end▁of▁sentence｜>",) * 2],
)
def test_another_models_padding_is_left_out(tokenizer, end, filler, with_ids):
    text = CHAIN + end + filler * 5
    ids = tokenizer.encode(CHAIN + end) + tokenizer.encode(filler) * 5
    chain = encode(tokenizer, text=text, token_ids=ids if with_ids else None)
    assert chain.token_ids == tokenizer.encode(CHAIN + end) and chain.padding_tokens >= 5


def test_an_ordinary_token_may_be_the_filler(tokenizer):
    assert encode(tokenizer, token_ids=[50, 2, 60, 60, 60]).token_ids == [50, 2]
    assert encode(tokenizer, token_ids=[50, 60, 60, 60]).token_ids == [50, 60, 60, 60]


@pytest.mark.parametrize("text", ["<s>So.</s>", "So.</s>\n", "So<br><br>", "So!!!!", "<|user|>So<|end|>", "A</s></s>B"])
def test_what_is_not_padding_stays(tokenizer, text):
    chain = encode(tokenizer, text=text)
    assert (chain.token_ids, chain.padding_tokens) == (tokenizer.encode(text), 0)


def test_a_chain_of_nothing_but_padding_is_empty(tokenizer):
    for fields in ({"text": "<pad> <pad>"}, {"token_ids": [0, 0]}):
        with pytest.raises(Skip, match="no text"):
            encode(tokenizer, **fields)


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("field", ["spans", "token_labels"])
def test_labels_that_count_the_padding_land_on_their_tokens(model_dir, tokenizer, tmp_path, field, with_ids):
    text = "<pad><pad>" + CHAIN + "</s><pad><pad><pad>"
    ids, start = tokenizer.encode(text), text.index(" So")
    wanted = range(len(tokenizer.encode(text[:start])), len(ids) - 4)
    labels = {
        "spans": [{"start": start, "end": text.index("</s>"), "label": "answer"}],
        "token_labels": ["answer" if at in wanted else None for at in range(len(ids))],
    }
    path = write_jsonl(
        tmp_path / "in.jsonl", [{"cot": text, field: labels[field], "token_ids": ids if with_ids else None}]
    )
    capture(model_dir, path, tmp_path / "run")
    (record,) = label_routing(tmp_path / "run", path).records
    assert tokenizer.decode(record.token_ids[record.mask(1)[:, 0]]) == " So four."


def test_a_folder_with_padding_in_it_is_put_right(model, model_dir, tokenizer, tmp_path, monkeypatch):
    records = [{"cot": CHAIN}, {"cot": CHAIN + "</s>" * 6}]
    path, folder = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "unpadded", lambda padding, record: (record, "", 0))
        capture(model_dir, path, folder, shard_size=1)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"methods": {}}))
    assert RoutingStore(folder)[1].token_ids.tolist().count(2) == 6 and "Run the same command" in verify_run(folder)
    with pytest.raises(InputError, match="has padding as part of record 1.*same capture command"):
        label_routing(folder)

    before, edited = snapshot(folder), write_jsonl(tmp_path / "edited.jsonl", [{"cot": "Other."}, records[1]])
    with pytest.raises(InputError, match="is not what"):
        capture(model_dir, edited, folder, shard_size=1)
    assert snapshot(folder) == before
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(capturing, "fill_in_turn", lambda *given: 1 / 0)
        capture(model_dir, path, folder, shard_size=1)

    report = capture(model_dir, path, folder, shard_size=1)
    assert (report["shards_reused"], report["left_out"]) == (1, ["5 padding tokens left out of the stored ids."])
    assert_routed_as(RoutingStore(folder)[1], model, tokenizer.encode(CHAIN + "</s>"))
    assert "revised" not in verify_run(folder)
