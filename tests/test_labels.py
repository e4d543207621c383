"""Labels reach the right tokens, from every source, or are refused."""

import csv
import re

import numpy as np
import pytest
import torch
from helpers import read_jsonl, samples, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from analysis_lib.chains.labels import Pattern, token_ranges
from analysis_lib.chains.token_offsets import tokenize
from analysis_lib.core.errors import InputError
from analysis_lib.core.tokenization.sentences import sentence_spans
from analysis_lib.routing.capture import capture
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.sheets import export_sentences, import_sentences
from analysis_lib.routing.store import RoutingStore

STEPS = ["The rate is 12.", "Wait, 鶴は二羽 🙂.", "So the rate is 12."]
TEXT = "\n".join(STEPS)
RECORDS = [
    {"idx": "a", "steps": STEPS, "mistake_index": 1, "problem": 1, "good": True},
    {"idx": "-7", "cot": "One. Two.", "problem": 1.0, "good": False},
    {"idx": 9, "cot": "Three.", "problem": 2, "good": None},
]
TEXTS = st.text(alphabet="ab .\n鶴é🙂\u2028", max_size=30)


@pytest.fixture(scope="module")
def store(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    capture(model_dir, write_jsonl(folder / "in.jsonl", RECORDS), folder / "run")
    RoutingStore(folder / "run").export_pt(folder / "pt")
    return folder / "run"


def texts_by_label(labelled, tokenizer):
    """What each label's tokens decode to, span by span. Uses no stored offset."""
    found = {}
    for record in labelled.records:
        for first, stop, label in record.spans:
            found.setdefault(labelled.labels[label], []).append(tokenizer.decode(record.token_ids[first:stop]))
    return found


def labels_file(folder, **fields):
    return write_jsonl(folder / "labels.jsonl", [{"idx": "a"} | fields, {"idx": "-7"}, {"idx": 9}])


@given(TEXTS, st.data())
def test_a_token_belongs_to_the_spans_that_share_a_character_with_it(tokenizer, text, data):
    _, offsets = tokenize(tokenizer, text + "a")
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(text) + 1)] * 2)))
    expected = []
    for number, (low, high) in enumerate(offsets):
        piece = (text + "a")[low:high]
        own = range(high - len(piece.lstrip(" ")) if piece.strip(" ") else low, high)
        expected += [number] * bool(set(own) & set(range(start, end)))
    ((first, stop),) = token_ranges(text + "a", np.array(offsets), np.array([(start, end)]))
    assert list(range(first, stop)) == expected


@given(TEXTS)
def test_sentences_hold_every_character_but_white_space_once(text):
    assert "".join("".join(text[start:end] for start, end in sentence_spans(text)).split()) == "".join(text.split())


def test_a_mistake_index_labels_steps_and_a_null_one_nothing(store, tokenizer):
    assert texts_by_label(label_routing(store), tokenizer) == {
        "before": STEPS[:1],
        "at": STEPS[1:2],
        "after": STEPS[2:],
    }


def test_step_labels_win_over_a_mistake_index_unless_it_is_asked_for(store, tokenizer, tmp_path):
    path = labels_file(tmp_path, step_labels=["x", None, ["x", "y"]], mistake_index=0)
    assert texts_by_label(label_routing(store, path), tokenizer) == {"x": [STEPS[0], STEPS[2]], "y": STEPS[2:]}
    assert label_routing(store, path, label_field="mistake_index").labels == ["after", "at"]


def test_spans_count_characters_and_not_bytes(store, tokenizer, tmp_path):
    spans = [
        {"start": TEXT.index(word), "end": TEXT.index(word) + len(word), "label": word} for word in ("二", "🙂", "So")
    ]
    found = texts_by_label(label_routing(store, labels_file(tmp_path, spans=spans)), tokenizer)
    assert {label: texts[0].strip() for label, texts in found.items()} == {"二": "二", "🙂": "🙂", "So": "So"}


def test_token_labels_go_one_to_a_token(store, tokenizer, tmp_path):
    labels = [None] * len(tokenizer.encode(TEXT))
    labels[1], labels[2], labels[-1] = "x", ["x", 5], 5
    (record, *_) = label_routing(store, labels_file(tmp_path, token_labels=labels)).records
    assert np.argwhere(record.mask(2)).tolist() == [[1, 1], [2, 0], [2, 1], [len(labels) - 1, 0]]


def test_patterns_replace_the_records_own_labels_or_join_a_named_field(store, tokenizer):
    assert texts_by_label(label_routing(store, patterns={"p": "鶴|Three"}), tokenizer) == {"p": ["鶴", "Three"]}
    assert label_routing(store, label_field="good", patterns={"p": "Two"}).labels == ["good=false", "good=true", "p"]
    with pytest.warns(UserWarning, match="Nothing matches the pattern for 'q'"):
        label_routing(store, patterns={"p": "Two", "q": "absent"})


def test_a_csv_of_labels_joins_by_id_and_borrows_the_groups(store, tmp_path):
    (tmp_path / "labels.csv").write_text("IDX;Good\n9;TRUE\na;FALSE\n-7;\n")
    labelled = label_routing(store, tmp_path / "labels.csv", label_field="good", group_field="problem")
    assert labelled.label_spans().select("idx", "group", "label").rows() == [
        ("a", "1", "good=false"),
        ("9", "2", "good=true"),
    ]
    assert list(labelled.groups) == ["1", "2"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"spans": [{"start": 0, "end": len(TEXT) + 1, "label": "x"}]}, "record 'a', span 0.* out of range"),
        ({"spans": [{"start": -1, "end": 3, "label": "x"}]}, "record 'a', span 0.* out of range"),
        ({"spans": [{"start": 4, "end": 3, "label": "x"}]}, "record 'a', span 0.* out of range"),
        ({"spans": [{"start": 0.5, "end": 3, "label": "x"}]}, "must be a whole number"),
        ({"spans": [{"start": 0, "end": 3, "name": "x"}]}, "needs start, end, and label"),
        ({"spans": [[0, 3]]}, "needs start, end, and label"),
        ({"step_labels": "['a', 'b', 'c']"}, "is not JSON"),
        ({"spans": "0-3"}, "spans must be a list"),
        ({"spans": [{"start": 0, "end": 3, "label": {"a": 1}}]}, "a label must be text"),
        ({"token_labels": ["x"] * 3}, "3 token_labels"),
        ({"token_labels": ["x"] * 300}, "300 token_labels"),
        ({"step_labels": ["x"]}, "1 step_labels for 3 steps"),
        ({"mistake_index": 3}, "out of range for 3 steps"),
        ({"mistake_index": -2}, "out of range for 3 steps"),
        ({"cot": TEXT + " More."}, "does not have the text"),
        ({"token_ids": [5, 6]}, "does not have the tokens"),
    ],
)
def test_bad_labels_are_refused_with_their_line(store, tmp_path, fields, message):
    with pytest.raises(InputError, match=f"labels.jsonl, line 1: .*{message}"):
        label_routing(store, labels_file(tmp_path, **fields))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_field": "problm"}, "Did you mean 'problem'"),
        ({"group_field": "good"}, "record 9 has no text or number"),
        ({"label_field": "spans"}, "no record has a label in 'spans'"),
        ({"patterns": {"p": "("}}, "not a regular expression"),
        ({"patterns": {"p": "absent"}}, "nothing in the chains matches"),
        ({"patterns": ["Wait"]}, "must map each label"),
        ({"num_experts": 9}, "has 8 experts a layer"),
    ],
)
def test_bad_options_are_refused(store, options, message):
    with pytest.raises(InputError, match=message):
        label_routing(store, **options)


def test_records_on_one_side_only_are_reported(store, tmp_path):
    path = write_jsonl(tmp_path / "labels.jsonl", [{"idx": "a", "good": 1}, {"idx": "new", "good": 0}])
    with pytest.warns(UserWarning):
        labelled = label_routing(store, path, label_field="good")
    assert [note.partition(": ")[2] for note in labelled.notes] == ["2 stored records (-7, 9).", "1 record (new)."]


def test_labels_and_groups_that_look_like_typing_slips_are_reported(store, tmp_path):
    rows = [{"idx": idx, "good": name, "problem": name} for idx, name in (("a", "Re-do"), ("-7", "re-do."), (9, "x"))]
    with pytest.warns(UserWarning, match="spelt nearly alike"):
        labelled = label_routing(
            store, write_jsonl(tmp_path / "in.jsonl", rows), label_field="good", group_field="problem"
        )
    assert [note.partition(": ")[2] for note in labelled.notes] == [
        "'good=Re-do', 'good=re-do.'.",
        "'Re-do', 're-do.'.",
    ]


def test_a_label_field_is_never_borrowed_from_the_capture(store, tmp_path):
    assert label_routing(
        store, labels_file(tmp_path, good="new", x=1), label_field="good", patterns={"p": "One"}
    ).labels == ["good=new", "p"]
    with pytest.raises(InputError, match="Did you mean 'good2'"):
        label_routing(store, labels_file(tmp_path, good2=True), label_field="good")
    with pytest.raises(InputError, match="record '-7' has no text or number"):
        label_routing(store, labels_file(tmp_path, problem=5), group_field="problem")


def test_a_table_of_spans_leaves_out_records_with_no_row_and_reports_doubtful_ones(store, tmp_path):
    (tmp_path / "spans.csv").write_text("idx,start,end,label\na,0,3,NA\na,4,8,NA\n9,0,5,\n")
    with pytest.warns(UserWarning):
        labelled = label_routing(store, tmp_path / "spans.csv")
    assert [record.idx for record in labelled.records] == ["a", 9]
    for note, part in zip(
        labelled.notes, ["nowhere in 1 record", "1 stored record (-7)", "as labels: 'NA'"], strict=True
    ):
        assert part in note


def test_a_cut_chain_keeps_the_labels_of_its_tokens_and_a_shared_prompt_is_one_group(model_dir, tokenizer, tmp_path):
    count = len(tokenizer.encode(TEXT))
    records = [
        {"prompt": "Q", "cot": TEXT, "token_labels": list("xy") + ["z"] * (count - 2)},
        {"prompt": "Q", **RECORDS[0]},
    ]
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "run", max_tokens=2)
    with pytest.warns(UserWarning):
        labelled = label_routing(tmp_path / "run")
    assert labelled.labels == ["before", "x", "y"]
    assert "2 labelled spans" in labelled.notes[0] and len(labelled.groups) == 1


def test_an_edited_copy_of_the_records_is_refused(model_dir, tmp_path):
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", RECORDS), tmp_path / "run")
    write_jsonl(tmp_path / "run/records.jsonl", RECORDS[:1])
    with pytest.raises(InputError, match="has been edited"):
        label_routing(tmp_path / "run")


def test_pt_shards_get_the_labels_of_the_capture(store, model_dir, tokenizer):
    shards, records = store.parent / "pt", store / "records.jsonl"
    labelled = label_routing(shards, records, tokenizer=model_dir, num_experts=8)
    assert texts_by_label(labelled, tokenizer) == texts_by_label(label_routing(store), tokenizer)
    assert labelled.routing(labelled.records[0]).text == TEXT
    assert label_routing(shards, records, label_field="good", num_experts=8).records[0].token_ids is None
    for options, message in [({}, "Give records"), ({"records": records}, "Give tokenizer")]:
        with pytest.raises(InputError, match=message):
            label_routing(shards, num_experts=8, **options)


def test_pt_shards_refuse_other_text_and_missing_records(store, model_dir, tmp_path):
    for records, message in [
        ([RECORDS[0], RECORDS[1] | {"cot": "One."}], "'-7' has .* tokens"),
        (RECORDS[:2], "lacks .* 9"),
    ]:
        with pytest.raises(InputError, match=message):
            label_routing(store.parent / "pt", write_jsonl(tmp_path / "in.jsonl", records), tokenizer=model_dir)


def test_pt_shards_may_hold_the_tokenizers_start_token(tokenizer, model_dir, tmp_path):
    marked = type(tokenizer).from_pretrained(model_dir, add_bos_token=True)
    marked.save_pretrained(tmp_path / "tokenizer")
    count = len(marked.encode(TEXT))
    assert count == len(tokenizer.encode(TEXT)) + 1
    routing = {"topk_ids": {0: torch.zeros(count, 1, dtype=torch.int16)}, "topk_gates": {0: torch.ones(count, 1)}}
    torch.save(routing | {"sample_ids": ["a"], "sample_lengths": [count]}, tmp_path / "shard_0000.pt")
    labelled = label_routing(
        tmp_path, write_jsonl(tmp_path / "in.jsonl", RECORDS[:1]), tokenizer=tmp_path / "tokenizer", num_experts=2
    )
    assert texts_by_label(labelled, tokenizer)["before"] == STEPS[:1]


def filled_sheet(store, folder, edit=lambda rows: rows):
    export_sentences(store / "records.jsonl", folder / "blank.csv")
    with (folder / "blank.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert [row[3] for row in rows] == [*STEPS, "One.", "Two.", "Three."]
    rows[1][4], rows[4][4] = "doubt, check", " check "
    with (folder / "sheet.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *edit(rows[::-1])])
    return folder / "sheet.csv"


def test_a_sheet_comes_back_sorted_and_saved_another_way(store, tokenizer, tmp_path):
    sheet, expected = filled_sheet(store, tmp_path), {"check": [STEPS[1], " Two."], "doubt": [STEPS[1]]}
    assert texts_by_label(label_routing(store, sheet), tokenizer) == expected
    import_sentences(sheet, store / "records.jsonl", tmp_path / "out.jsonl")
    assert texts_by_label(label_routing(store, tmp_path / "out.jsonl"), tokenizer) == expected
    assert read_jsonl(tmp_path / "out.jsonl")[0]["problem"] == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda rows: [[*row[:3], other[3], row[4]] for row, other in zip(rows, rows[::-1], strict=True)],
            "change only its labels",
        ),
        (lambda rows: [*rows, ["8", 0, 1, "T", "x"]], "no record has the idx '8'"),
        (lambda rows: [[*row[:4], ""] for row in rows], "has no labels"),
    ],
)
def test_a_spoilt_sheet_is_refused_and_writes_nothing(store, tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        import_sentences(filled_sheet(store, tmp_path, edit), store / "records.jsonl", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_the_samples_spans_are_whole_sentences_of_tokens(model_dir, tokenizer, tmp_path):
    capture(model_dir, out=tmp_path)
    expected = {}
    for record in samples():
        for span in record["spans"]:
            expected.setdefault(span["label"], []).append(record["cot"][span["start"] : span["end"]])
    found = texts_by_label(label_routing(tmp_path), tokenizer)
    assert {label: [text.strip() for text in texts] for label, texts in found.items()} == expected


def test_a_pattern_labels_the_sentences_of_its_matches(store, tokenizer):
    labelled = label_routing(store, patterns={"rate": "sentence:rate|e i", "two": "sentence:Tw"})
    assert texts_by_label(labelled, tokenizer) == {"rate": [STEPS[0], STEPS[2]], "two": [" Two."]}


@pytest.mark.parametrize("pattern", [r"x_{i}", r"\\frac{d}{dx}", r"\d{2,}|a{,2}x", r"[{}]\{?", r"\N{DIGIT ONE}"])
def test_a_pattern_matches_what_it_does_in_pythons_re(pattern):
    text = r"x_{i} and x_j: \frac{d}{dx} of \frac12, aax {{"
    found = [mark[:2] for mark in Pattern.of("x", pattern).marks(text)]
    assert found and found == [match.span() for match in re.finditer(pattern, text)]


def test_a_pattern_that_would_not_end_is_refused(store, monkeypatch):
    monkeypatch.setattr("analysis_lib.chains.labels.PATTERN_SECONDS", 0.05)
    with pytest.raises(InputError, match=r"record 'a', the pattern for 'slow' took over .* 'sentence:"):
        label_routing(store, patterns={"slow": r"(?s)((.|\w|\s)+)+(?<=!!)"})
