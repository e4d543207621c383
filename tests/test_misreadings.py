"""Files that invite a wrong reading: each is read rightly, or refused with a flag that works."""

import pytest
from helpers import write_jsonl

from analysis_lib.chains.records import read_records
from analysis_lib.core.errors import InputError
from analysis_lib.routing.preview import preview_records

STEPS, USER = ["One.", "Two.", "Three."], {"role": "user", "content": "Why?"}


@pytest.fixture
def preview(tmp_path):
    return lambda rows, **options: preview_records(records=write_jsonl(tmp_path / "in.jsonl", rows), **options)


def with_steps(name, values):
    return [{"question": f"Q{n}?", "steps": [f"{n}.", *STEPS[1:]], name: value} for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"solution": "4", "Long_CoT": "Two and two."}], "--text-field solution or --text-field Long_CoT"),
        ([{"question": "What is it now?", "answer": "It is 4.", "id": "a"}], "longest texts, give --text-field answer"),
        ([{"doc_id": 0, "resps": [[["-1.5", "False"]], [["-0.2", "True"]]]}], "no record has the field"),
        ([{"conversations": [USER, {"role": "assistant", "content": "+"}]}], "no record has the field"),
        ([{"response": "['So.', 'No.']"}], "json.dumps"),
        ([{"response": "[{'role': 'user', 'content': 'Why?'}]"}], "json.dumps"),
        ([{"response": "So."}] * 200 + [{"output": "No."}], "line 201: the row has output where others have response"),
    ],
)
def test_what_may_not_be_the_chain_is_not_taken_for_it(preview, rows, message):
    with pytest.raises(InputError, match=message):
        preview(rows)


def test_a_short_field_that_is_named_like_reasoning_is_no_rival(preview):
    assert "Chains are in response" in preview([{"response": "Two and two make four.", "reasoning_type": "a sum"}])


@pytest.mark.parametrize("values", [[[1, -1], [1, 1, 1], [-1]], [[1, -1], [-1]]])
def test_ratings_that_stop_at_the_first_fault_label_the_first_steps(preview, values):
    assert preview(with_steps("ratings", values)).endswith("⟦ratings=1│0.⟧\n⟦ratings=-1│Two.⟧\nThree.")


def test_ratings_that_are_short_for_no_such_reason_are_an_error(preview):
    with pytest.raises(InputError, match="2 ratings for 3 steps"):
        preview(with_steps("ratings", [[1, 1, 1], [1, 1, -1], [1, 1]]))


def test_a_wrong_step_may_have_a_longer_name_and_be_not_applicable(preview):
    shown = preview(with_steps("solution_first_error_step", [2, 3, "N/A"]))
    assert shown.endswith("⟦before│0.⟧\n⟦at│Two.⟧\n⟦after│Three.⟧") and "at in 2 records" in shown


@pytest.mark.parametrize(("name", "values"), [("num_error_steps", [2, 1, 0]), ("slip", [2, -1, 0])])
def test_a_number_that_might_be_a_step_becomes_neither_steps_nor_classes(preview, name, values):
    assert "No labels" in preview(with_steps(name, values))
    with pytest.raises(InputError, match="might be the number of a wrong step"):
        preview(with_steps(name, values), label_field=name)


def test_a_grade_is_a_verdict_on_one_chain(preview):
    rows = [{"question": f"Q{n}?", "responses": [f"So {n}.", f"No {n}."]} for n in range(2)]
    assert "No labels" in preview([row | {"exact_match": n} for n, row in enumerate(rows)])
    assert "No labels" in preview([{"response": key, "correct": key} for key in "AB"])
    assert "correctness_checked=true in 2" in preview([row | {"correctness_checked": [True, False]} for row in rows])


def test_one_filters_grade_labels_the_records_on_which_the_filters_agree_too(preview):
    rows = [
        {"doc_id": n, "resps": [[f"So {n}."]], "filter": name, "exact_match": grade}
        for name, grades in [("strict", [0, 0, 1]), ("loose", [0, 1, 1])]
        for n, grade in enumerate(grades)
    ]
    assert "=0 in 1 record, copies.1.exact_match=1 in 2 records" in preview(rows, label_field="copies.1.exact_match")


def test_one_question_under_several_prompts_is_one_group(preview):
    pairs = [(f"Q{n}?", form) for n in range(3) for form in ("Say: {}", "{} Be brief.")]
    rows = [{"prompt": form.format(question), "response": form + question} for question, form in pairs]
    for extra, groups in [
        (lambda question: {"question": question}, 3),
        (lambda question: {"doc_id": question, "doc": {"body": question}}, 3),
        (lambda question: {"problem": "sums" if question == "Q0?" else "rates"}, 6),
        (lambda question: {"question": "?"}, 6),
    ]:
        shown = preview([row | extra(question) for row, (question, _) in zip(rows, pairs, strict=True)])
        assert f"6 records in {groups} groups" in shown


def test_a_records_own_question_wins_over_a_template_above_it(tmp_path):
    row = {"prompt": "Solve: {problem}", "data": [{"problem": "Why?", "response": "So."}]}
    [record] = read_records(write_jsonl(tmp_path / "in.jsonl", [row]))
    assert (record.question, record.prompt) == ("Why?", None)


@pytest.mark.parametrize(
    "asked",
    [
        {"messages": [USER], "system_prompt": "Be brief."},
        {"params": {"messages": [USER], "system": "Be brief."}},
        {"request": {"contents": [USER], "systemInstruction": {"parts": [{"text": "Be brief."}]}}},
    ],
)
def test_a_requests_system_message_is_read(preview, asked):
    assert "[system] Be brief.\n[user] Why?" in preview([asked | {"response": "So."}])


def test_parts_of_a_prompt_that_are_not_read_are_named(preview):
    row = {"context": "It rained.", "question": "Why?", "options": ["Wet", "Dry"], "response": "So."}
    assert "The prompts do not include context, options." in preview([row])
    assert "do not include" not in preview([row | {"prompt": "It rained. Why? Wet or Dry"}])
