"""Records in the shapes that people publish, through capture and the join to their labels."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest
from helpers import ROOT, assert_routed_as, read_jsonl, workbench, write_jsonl

from analysis_lib.chains.records import read_records
from analysis_lib.core.errors import InputError
from analysis_lib.core.manifest import read_manifest
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.captured_records import copy_by_shard
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.preview import preview_records
from analysis_lib.routing.store import RoutingStore

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = ROOT / "tests/fixtures/published"
JARS = "A crate holds 12 jars. How many jars are in 7 crates?"
ASKED = f"<s>user: {JARS}\nassistant: "
STEPS = ["Each crate has 12 jars.", "7 x 12 = 84.", "There are 84 jars."]
SOLVED = " ".join(STEPS)


@pytest.fixture
def run(model_dir, tmp_path):
    def run(source, **options):
        path = CASES / source if isinstance(source, str) else write_jsonl(tmp_path / "in.jsonl", source)
        return capture(model_dir, path, tmp_path / "run", **options), RoutingStore(tmp_path / "run")

    return run


def labelled_texts(store, *records, **options):
    """Each labelled stretch, as (id, label, its text)."""
    found = []
    for row in label_routing(store, *records, **options).label_spans().iter_rows(named=True):
        stored = store[row["idx"]]
        start, end = stored.offsets[row["first"], 0], stored.offsets[row["stop"] - 1, 1]
        found.append((stored.idx, row["label"], stored.text[start:end].strip()))
    return found


def groups_of(store, **options):
    groups = {}
    for record in label_routing(store, **options).records:
        groups.setdefault(record.group, []).append(record.idx)
    return groups


@pytest.mark.parametrize(
    ("name", "records", "groups", "prompt", "chain"),
    [
        ("first-error.json", 6, 3, ASKED, "\n".join(STEPS)),
        ("several-chains-a-row.jsonl", 6, 3, ASKED, SOLVED),
        ("messages-only.jsonl", 3, 3, ASKED, f"<think>\n{STEPS[0]} {STEPS[1]}\n</think>\n\n{STEPS[2]}"),
        ("from-and-value.json", 3, 3, f"<s>system: Be brief.\nuser: {JARS}\nassistant: ", SOLVED),
        ("batch-output.jsonl", 2, 2, "", f"{STEPS[0]} {STEPS[1]}\n\n{STEPS[2]}"),
        ("harness-samples.jsonl", 3, 3, f"Q: {JARS}\nA:", " " + SOLVED),
        ("keyed-by-problem.json", 6, 3, ASKED, SOLVED),
        ("span-triples.jsonl", 3, 3, "", SOLVED),
    ],
)
def test_a_published_shape_is_read_with_no_flag(run, model, tokenizer, tmp_path, name, records, groups, prompt, chain):
    _, store = run(name)
    assert_routed_as(store[store.sample_ids[0]], model, tokenizer.encode(chain), tokenizer.encode(prompt))
    report = analyse_routing(tmp_path / "run", out=tmp_path / "routing")
    assert (len(store), report["groups"]) == (records, groups)


def test_a_first_wrong_step_is_an_index_and_not_a_class(run):
    found = labelled_texts(run("first-error.json")[1])
    assert {idx for idx, _, _ in found} == {"s-1", "s-3", "s-5"}
    assert sorted(each[1:] for each in found if each[0] == "s-1") == [
        ("after", "There are 19 jars."),
        ("at", "7 + 12 = 19."),
        ("before", "Each crate has 12 jars."),
    ]


def test_values_show_that_steps_count_from_one(run):
    found = labelled_texts(run("error-steps-from-one.jsonl")[1])
    assert [text for idx, label, text in found if (idx, label) == ("e2", "at")] == ["So 29 seats are free."]
    assert [text for idx, label, text in found if (idx, label) == ("e0", "before")] == [STEPS[0]]


@pytest.mark.parametrize("name", ["error_steps", "first_error_step", "First Wrong Step", "earliest_error_index"])
def test_counting_that_nothing_shows_is_asked_about(run, name):
    _, store = run([{"question": JARS, "steps": STEPS, name: 1}])
    with pytest.raises(InputError, match="--first-step 0 or --first-step 1"):
        label_routing(store)
    for first_step in (0, 1):
        assert (0, "at", STEPS[1 - first_step]) in labelled_texts(store, first_step=first_step)


def test_a_field_that_only_might_be_an_index_is_not_guessed_at(run):
    _, store = run([{"steps": [*STEPS, str(label)], "label": label} for label in (0, 1, 2)])
    with pytest.warns(UserWarning, match="label might be the number of a wrong step, or a class"):
        assert label_routing(store).labels == []
    with pytest.raises(InputError, match="--label-shape record"):
        label_routing(store, label_field="label")
    assert label_routing(store, label_field="label", label_shape="record").labels == ["label=0", "label=1", "label=2"]
    assert (2, "at", STEPS[2]) in labelled_texts(store, label_field="label", first_step=0)


@pytest.mark.parametrize("fault", ["unsure", 7])
def test_one_faulty_index_does_not_make_classes_of_the_rest(run, fault):
    _, store = run([{"steps": [*STEPS, str(label)], "label": label} for label in (-1, 0, 2, fault)])
    with pytest.raises(InputError, match="might be the number of a wrong step"):
        label_routing(store, label_field="label")
    with pytest.raises(InputError, match=f"line 4: in record 3, label .*{fault}"):
        label_routing(store, label_field="label", first_step=0)


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"steps": STEPS, "ratings": [1, -1, 1]}, "ratings=-1"),
        ({"steps": STEPS, "ratings": ["1e0", "－１", "１"]}, "ratings=-1"),
        ({"completions": STEPS, "labels": [True, False, True], "text_field": "completions"}, "labels=false"),
        ({"steps": [{"text": s, "rating": int(s != STEPS[1])} for s in STEPS]}, "rating=0"),
    ],
)
def test_a_rating_for_each_step(run, fields, label):
    row = {name: value for name, value in fields.items() if name != "text_field"}
    found = labelled_texts(run([row], text_field=fields.get("text_field"))[1])
    assert [text for _, name, text in found if name == label] == [STEPS[1]]
    assert len({name for _, name, _ in found}) == 2


def test_chains_of_one_row_keep_their_own_grades(run):
    _, store = run("several-chains-a-row.jsonl")
    assert list(groups_of(store).values()) == [[f"u{row}/0", f"u{row}/1"] for row in range(3)]
    grades = {idx: label for idx, label, _ in labelled_texts(store, label_field="correctness")}
    assert grades == {f"u{row}/{n}": f"correctness={['true', 'false'][n]}" for row in range(3) for n in range(2)}


def test_chains_of_one_row_are_a_group_with_no_prompt_to_show_it(run):
    rows = [{"a": {"solution": f"So {n}.", "ok": 1}, "b": {"solution": f"No {n}.", "ok": 0}} for n in range(2)]
    _, store = run(rows, text_field="*.solution", label_field="*.ok")
    assert list(groups_of(store).values()) == [["0/a", "0/b"], ["1/a", "1/b"]]
    assert [text for _, label, text in labelled_texts(store) if label.endswith("=0")] == ["No 0.", "No 1."]


def test_keys_name_the_groups(run):
    assert {name: len(ids) for name, ids in groups_of(run("keyed-by-problem.json")[1]).items()} == {
        "p0": 2,
        "p1": 2,
        "p2": 2,
    }


def test_a_failed_request_is_a_skip_and_the_lack_of_prompts_is_said(run, tmp_path, capfd):
    _, store = run("batch-output.jsonl")
    assert store.sample_ids == ["q0", "q1"]
    [skip] = read_jsonl(tmp_path / "run/skipped.jsonl")
    assert (skip["idx"], skip["reason"], skip["detail"]) == ("q2", "failed_request", "No reply")
    assert "the model reads none" in "".join(capfd.readouterr().err.splitlines()[:3])
    assert labelled_texts(store, label_field="reply_part")[:2] == [
        ("q0", "reasoning", f"{STEPS[0]} {STEPS[1]}"),
        ("q0", "answer", STEPS[2]),
    ]


def test_copies_that_differ_in_their_grade_are_asked_about(run):
    rows = read_jsonl(CASES / "harness-samples.jsonl")
    rows[0]["exact_match"] = 0.0
    _, store = run(rows)
    with pytest.raises(InputError, match=r"--label-field copies\.0\.exact_match"):
        label_routing(store, label_field="exact_match")


def test_tags_become_spans_and_the_model_reads_none(run, model, tokenizer):
    _, store = run("inline-labels.jsonl", inline_labels=["restate", "compute"])
    assert_routed_as(store[0], model, tokenizer.encode(SOLVED), tokenizer.encode(ASKED))
    expected = [(0, "restate", STEPS[0]), (0, "compute", STEPS[1])]
    assert labelled_texts(store)[:2] == labelled_texts(store, CASES / "inline-labels.jsonl")[:2] == expected


def test_triples_are_spans(run):
    assert labelled_texts(run("span-triples.jsonl")[1])[:2] == [(1, "restate", STEPS[0]), (1, "compute", STEPS[1])]


@pytest.mark.parametrize(("codec", "size"), [("utf-16-le", 2), ("utf-8", 1), ("utf-32-le", 4)])
def test_a_spans_own_text_proves_its_unit(run, codec, size):
    [row] = read_jsonl(CASES / "offsets-in-utf16.jsonl")
    span = row["spans"][0]
    start = len(row["cot"].partition(span["text"])[0].encode(codec)) // size
    assert codec != "utf-16-le" or start == span["start"]
    span |= {"start": start, "end": start + len(span["text"])}
    bare = {"idx": 1, "cot": row["cot"] + " Done.", "spans": [[span["start"], span["end"], "doubt"]]}
    assert labelled_texts(run([row, bare])[1]) == [(idx, "doubt", "Wait, add or multiply?") for idx in (0, 1)]


def test_a_span_whose_text_disagrees_shows_both(run, tmp_path):
    run("span-text-disagrees.jsonl")
    with pytest.raises(InputError, match="record 0.*'Nine metres.' and covers 'There are 5'"):
        analyse_routing(tmp_path / "run", out=tmp_path / "routing")


def test_labels_in_two_unicode_forms_are_one(run):
    rows = [{"cot": f"So {n}.", "spans": [[0, 2, label]]} for n, label in enumerate(["caf\u00e9", "cafe\u0301"])]
    assert label_routing(run(rows)[1]).labels == ["caf\u00e9"]


def test_padding_in_text_is_counted(run, tokenizer):
    rows = json.loads(json.dumps(read_jsonl(CASES / "padding-in-text.jsonl")).replace("<|end_of_text|>", "</s>"))
    report, store = run(rows)
    assert [record.token_ids.tolist().count(tokenizer.eos_token_id) for record in store.values()] == [1, 1, 1]
    assert report["padding_tokens"] == 18


@pytest.mark.parametrize("name", ["several-chains-a-row.jsonl", "keyed-by-problem.json", "first-error.json"])
def test_the_published_file_is_also_a_file_of_labels(run, name):
    _, store = run(name)
    assert labelled_texts(store, CASES / name) == labelled_texts(store) != []


def test_a_captures_copy_is_captured_as_the_file_was(run, model_dir, tmp_path):
    _, store = run("several-chains-a-row.jsonl")
    capture(model_dir, tmp_path / "run", tmp_path / "again")
    again = RoutingStore(tmp_path / "again")
    assert again.sample_ids == store.sample_ids and groups_of(again) == groups_of(store)
    assert all(again[idx].topk_ids.equal(store[idx].topk_ids) for idx in store)


def test_a_shard_that_is_added_to_the_folder_is_captured(model_dir, tmp_path):
    (tmp_path / "in").mkdir()
    for number in (1, 2):
        write_jsonl(tmp_path / f"in/part-{number}.jsonl", [{"question": "Why?", "solution": f"So {number}."}])
        assert capture(model_dir, tmp_path / "in", tmp_path / "run")["records"] == number


def test_a_capture_that_missed_its_questions_is_made_again(run, model_dir, model, tokenizer, tmp_path):
    """As one is that was made before questions were read: it holds them, and its routing is of the bare chains."""
    run([{"query_": JARS, "cot": SOLVED}])
    folder = tmp_path / "run"
    old = shutil.copytree(folder, tmp_path / "old")
    shutil.rmtree(folder)
    run([{"question": JARS, "cot": SOLVED}])
    manifest = json.loads((folder / "manifest.json").read_text())
    shard = "shards/shard_0000.safetensors"
    shutil.copy(old / shard, folder / shard)
    manifest["outputs"][shard] = json.loads((old / "manifest.json").read_text())["outputs"][shard]
    del manifest["methods"]["model_format"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert_routed_as(RoutingStore(folder)[0], model, tokenizer.encode(SOLVED))
    with pytest.warns(UserWarning, match="read no question"):
        label_routing(folder)

    _, store = run([{"question": JARS, "cot": SOLVED}])
    assert_routed_as(store[0], model, tokenizer.encode(SOLVED), tokenizer.encode(ASKED))


def test_a_preview_needs_no_weights(model_dir, tmp_path):
    model = shutil.copytree(model_dir, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tags = ["--inline-labels", "restate", "--inline-labels", "compute"]
    shown = workbench("preview", CASES / "inline-labels.jsonl", "--model", model, *tags, cwd=tmp_path)
    assert shown.returncode == 0 and list(tmp_path.iterdir()) == [model]
    assert "3 records in 3 groups" in shown.stdout and "compute in 3 records" in shown.stdout and ASKED in shown.stdout
    assert re.search(rf"⟦restate│{STEPS[0]}⟧ ?⟦compute│ ?{STEPS[1]}⟧ {STEPS[2]}", shown.stdout)


def test_a_preview_prints_on_a_terminal_that_has_only_ascii():
    shown = workbench("preview", CASES / "span-triples.jsonl", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert shown.returncode == 0 and STEPS[0] in shown.stdout


def test_a_preview_points_out_tags_and_sends_the_terminal_no_codes(tmp_path):
    shown = preview_records(records=write_jsonl(tmp_path / "in.jsonl", [{"cot": "<plan>So\x1b[2J.</plan>"}]))
    assert "--inline-labels plan" in shown and "\x1b" not in shown


@pytest.mark.slow
def test_four_solutions_nested_in_each_gsm8k_row(public_data):
    path = public_data / "cots/gsm8k_model_solutions.jsonl"
    right = sum(each["is_correct"] for row in read_jsonl(path) for each in row.values() if isinstance(each, dict))
    shown = preview_records(records=path, text_field="*.solution")
    assert "1,200 records in 300 groups" in shown and f"is_correct=true in {right} records" in shown


def test_a_rows_grade_is_not_each_of_its_chains_in_the_captures_copy_either(run):
    rows = [{"question": f"Q{n}?", "responses": [f"So {n}.", f"No {n}."], "exact_match": n} for n in range(2)]
    assert not label_routing(run(rows)[1]).labels


@pytest.mark.parametrize("fields", [lambda n: {"question": f"Q{n}?"}, lambda n: {"doc_id": n, "doc": {"body": n}}])
def test_one_question_under_two_prompts_stays_one_group_with_labels_from_another_file(run, tmp_path, fields):
    rows = [
        {"prompt": f"{word}: Q{n}?", "cot": f"{word} {n}."} | fields(n) for n in range(3) for word in ("Say", "Add")
    ]
    labels = write_jsonl(tmp_path / "labels.jsonl", [{"idx": n, "kind": n % 2} for n in range(6)])
    assert len(groups_of(run(rows)[1], records=labels, label_field="kind")) == 3


@pytest.mark.parametrize(
    "name", ["first-error.json", "several-chains-a-row.jsonl", "messages-only.jsonl", "batch-output.jsonl"]
)
def test_the_lines_that_workers_get_are_the_files_records(run, tmp_path, name):
    run(name, shard_size=2)
    shards = list(copy_by_shard(tmp_path / "run/records.jsonl", read_manifest(tmp_path / "run")))
    dealt = [replace(record, place="") for lines in shards for record in lines]
    assert dealt == [replace(record, place="") for record in read_records(CASES / name)]
    assert len(shards) == (len(dealt) + 1) // 2
