"""Benchmarks as they are published: options for each row, several columns of state, and quoted columns."""

import csv
import json

import numpy as np
import polars as pl
import pytest
from recipes import Built, row

from analysis_lib.core.errors import InputError, RunFailed
from analysis_lib.folds import selection
from analysis_lib.runner.verifying import verify_run

pytestmark = pytest.mark.filterwarnings("ignore:.*is empty")
ASKED = ["Which is a metal?", "Which is even?", "Which floats on water?"]
OPTIONS = [["wool", "tin", "clay", "Bob's oak"], ["3", "5", "7", "8"], ["cork", "lead", "granite", "gold"]]
RIGHT = [1, 3, 0]
ANSWERS = {
    "letter": lambda options, at: "ABCD"[at],
    "typed letter": lambda options, at: f" ({'abcd'[at]})",
    "from 0": lambda options, at: at,
    "from 1": lambda options, at: at + 1.0,
    "text": lambda options, at: options[at].upper(),
}
LISTS = {
    "json": json.dumps,
    "python": str,
    "array": lambda options: str(np.array(options, object)),
    "lettered": lambda options: json.dumps([f"{code}){text}" for code, text in zip("ABCD", options, strict=True)]),
    "by name": lambda options: json.dumps(dict(zip("ABCD", options, strict=True))),
    "two lists": lambda options: str({"text": np.array(options, object), "label": np.array([*"ABCD"], object)}),
}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def table(path="t.csv", question=None, **columns):
    return {"adapter": "table", "paths": [path], "columns": columns} | ({"question": question} if question else {})


def read_back(built):
    found = {each["state"]: (list(each["question"]["criteria"]), each["label"]) for each in built.read("test")}
    assert found == {asked: (own, own[at]) for asked, own, at in zip(ASKED, OPTIONS, RIGHT, strict=True)}


def lines(answer):
    return [[asked, *own, ANSWERS[answer](own, at)] for asked, own, at in zip(ASKED, OPTIONS, RIGHT, strict=True)]


@pytest.mark.parametrize("answer", ANSWERS)
def test_options_in_columns(tmp_path, answer):
    write_csv(tmp_path / "t.csv", [["question", *"ABCD", "answer"], *lines(answer)])
    built = Built(tmp_path, {"test/a": table(state="question", options=[*"ABCD"], label="answer")})
    read_back(built)
    assert answer.split()[-1] in built.manifest["inferred"][0]


def test_columns_by_position(tmp_path):
    write_csv(tmp_path / "t.csv", lines("letter"))
    read_back(Built(tmp_path, {"test/a": table(state=1, options=[2, 3, "4", "column_5"], label=6) | {"header": False}}))


@pytest.mark.parametrize("how", [*LISTS, "parquet"])
def test_options_in_one_list(tmp_path, how):
    frame = pl.DataFrame({"q": ASKED, "choices": list(map(LISTS.get(how, list), OPTIONS)), "answer": RIGHT})
    frame.write_parquet(tmp_path / "t.data") if how == "parquet" else frame.write_csv(tmp_path / "t.data")
    read_back(Built(tmp_path, {"test/a": table("t.data", state="q", options="choices", label="answer")}))


@pytest.mark.parametrize(
    ("lettering", "written", "read"),
    [
        ("{1}", ["A. thaliana", "B. subtilis"], ["A. thaliana", "B. subtilis"]),
        ("{1}", ["(a) only", "(b) only"], ["(a) only", "(b) only"]),
        ("{1}", ["A) tin", "B) oak"], ["tin", "oak"]),
        ("{0}. {1}", ["A. A. thaliana", "B. B. subtilis"], ["A. thaliana", "B. subtilis"]),
        ("({0}) {1}", ["(a) tin", "(b) oak"], ["tin", "oak"]),
    ],
)
def test_letters_that_may_be_text_go_only_where_most_rows_have_them(tmp_path, lettering, written, read):
    choices = [[*map(lettering.format, "ABCD", own)] for own in OPTIONS] + [written]
    frame = pl.DataFrame({"q": [*ASKED, "Which is it?"], "choices": choices, "answer": [*RIGHT, 1]})
    frame.write_parquet(tmp_path / "t.parquet")
    built = Built(tmp_path, {"test/a": table("t.parquet", state="q", options="choices", label="answer")})
    found = {each["state"]: ([*each["question"]["criteria"]], each["label"]) for each in built.read("test")}
    assert found["Which is it?"] == (read, read[1])
    assert found[ASKED[0]] == (OPTIONS[0], "tin")


def test_blank_repeated_and_missing_options(tmp_path):
    rows = [["a", "x", "", "y", "C"], ["b", "x", "y", "x", "C"], ["c", "x", "y", "", "C"], ["d", "x", "y", "z", ""]]
    write_csv(tmp_path / "t.csv", [["q", "A", "B", "C", "answer"], *rows])
    built = Built(tmp_path, {"test/a": table(state="q", options=[*"ABC"], label="answer")})
    found = {each["state"]: ([*each["question"]["criteria"]], each["label"]) for each in built.read("test")}
    assert found == {"a": (["x", "y"], "y"), "b": (["x", "y"], "x")}
    assert built.parts["test/a"]["invalid_reasons"] == {"label is missing": 1, "label is not an option": 1}


@pytest.mark.parametrize(
    ("options", "answers", "message", "said", "labels"),
    [
        ("xyz", "12", "could count from 0 or from 1", {"first": 1}, "xy"),
        ("xyz", "03", "line 2: the answer counts from 0, and at .*line 3 it", {"first": 0}, "x"),
        ("210", "02", "Set question.answer", {"answer": "text"}, "02"),
        ("BAO", "AB", "Set question.answer", {"answer": "letter"}, "BA"),
    ],
)
def test_answers_that_can_be_read_two_ways_are_asked_about(tmp_path, options, answers, message, said, labels):
    write_csv(
        tmp_path / "t.csv", [["q", "o1", "o2", "o3", "y"], *([f"q{at}", *options, y] for at, y in enumerate(answers))]
    )
    columns = {"state": "q", "options": ["o1", "o2", "o3"], "label": "y"}
    with pytest.raises(InputError, match=message):
        Built(tmp_path, {"test/a": table(**columns)})
    built = Built(tmp_path, {"test/a": table(question=said, **columns)})
    assert "".join(each["label"] for each in sorted(built.read("test"), key=lambda each: each["id"])) == labels


def test_a_whole_column_settles_what_one_answer_cannot(tmp_path):
    write_csv(
        tmp_path / "t.csv", [["q", "o1", "o2", "o3", "y"], ["a", 2, 1, 0, 2], ["b", 5, 6, 7, 7], ["c", *"xyz", "B"]]
    )
    built = Built(tmp_path, {"test/a": table(state="q", options=["o1", "o2", "o3"], label="y")})
    assert {each["state"]: each["label"] for each in built.read("test")} == {"a": "2", "b": "7", "c": "y"}


@pytest.mark.parametrize(
    ("answer", "header"), [("letter", True), ("from 0", True), ("letter", False), ("from 0", False)]
)
def test_a_recipe_that_forgets_the_options_is_refused(tmp_path, answer, header):
    write_csv(tmp_path / "t.csv", [["question", *"ABCD", "answer"]] * header + lines(answer))
    columns = {"state": "question", "label": "answer"} if header else {"state": 1, "label": 6}
    with pytest.raises(InputError, match="Name those as columns.options"):
        Built(tmp_path, {"test/a": table(question={"instructions": "Which?"}, **columns) | {"header": header}})


def test_one_question_has_the_same_options_in_every_fold(tmp_path):
    labels = {"test/a": "ps", "development/b": "pbs", "train/c": "pq", "test/moods": "xy", "train/moods": "yz"}
    parts = {}
    for at, (name, own) in enumerate(labels.items()):
        write_csv(tmp_path / f"{at}.csv", [["text", "y"], *([f"{at}{label}", label] for label in own)])
        parts[name] = table(f"{at}.csv", {"instructions": "Which?"}, state="text", label="y")
    built = Built(tmp_path, parts)
    found = {
        (each["source"]["panel"] == "moods", "".join(each["question"]["criteria"]))
        for fold in ("test", "development", "train")
        for each in built.read(fold)
    }
    assert found == {(False, "bpqs"), (True, "xyz")}


def pairs(folder, test, train, more=None):
    columns = {"state": ["premise", "hypothesis"], "label": "y", "id": "id"}
    rows = [
        [*each, "yes", f"{side}{at}", side] for side, own in (("t", test), ("r", train)) for at, each in enumerate(own)
    ]
    write_csv(folder / "t.csv", [["premise", "hypothesis", "y", "id", "side"], *rows])
    keys = table(question={"type": "noul", "instructions": "Does it follow?"}, **columns)
    return Built(
        folder, {"test/a": keys | {"where": {"side": "t"}}, "train/a": keys | {"where": {"side": "r"}}} | (more or {})
    )


FERRY = "The ferry left at dawn with nine cars aboard."


def test_each_distinctive_field_claims_on_its_own(tmp_path):
    train = [
        (FERRY.upper(), "No."),
        ("It rained.", FERRY),
        (f"{FERRY} Again.", "Snow fell."),
        ("Bread is sold.", "It is so."),
    ]
    built = pairs(tmp_path, [(FERRY, "It is so.")], train, {"train/b": [row("whole", FERRY)]})
    assert built.read("test")[0]["state"] == {"premise": FERRY, "hypothesis": "It is so."}
    kinds = {
        "r0": "contaminated_state",
        "r1": "contaminated_state",
        "r2": "near_duplicate",
        "whole": "contaminated_state",
    }
    assert built.dropped == {name: (kind, "t0") for name, kind in kinds.items()}
    assert "matches its manifest" in verify_run(built.out)


@pytest.mark.parametrize(
    ("stock", "rows"),
    [(["Say whether this text is about sport."], 2), (["It is about sport today.", "It is about the weather."], 24)],
)
def test_a_stock_phrase_claims_nothing(tmp_path, stock, rows):
    test, train = (
        [(f"{side} {at} {side}most {side}ly", stock[at % len(stock)]) for at in range(rows)]
        for side in ("one", "other")
    )
    built = pairs(tmp_path, test, train)
    assert built.dropped == {} and "'hypothesis', what recurs too often" in built.manifest["inferred"][0]


def test_a_premise_that_recurs_more_than_the_rest_still_claims(tmp_path):
    train = [(FERRY if at < 30 else f"Bus {at} left stop {at} late.", f"Hypothesis {at}") for at in range(70)]
    assert len(pairs(tmp_path, [(FERRY, "Yes."), ("A tram came in early today.", "No.")], train).dropped) == 30


def test_labels_that_are_indexes_or_missing(tmp_path):
    write_csv(tmp_path / "t.csv", [["text", "y", "z"], ["a", 0, "yes"], ["b", 2, "no"], ["c", -1, "-"]])

    def labels(column, **question):
        keys = table("../t.csv", {"instructions": "Which?"} | question, state="text", label=column)
        rows = Built(tmp_path / f"{column}{len(question)}", {"test/a": keys}).read("test")
        return [*rows[0]["question"]["criteria"]], {each["state"]: each["label"] for each in rows}

    assert [labels("y"), labels("z")] == [(["0", "2"], {"a": "0", "b": "2"}), (["no", "yes"], {"a": "yes", "b": "no"})]
    with pytest.raises(InputError, match="Set question.first"):
        labels("y", criteria=[*"pqr"])
    assert labels("y", criteria=[*"pqr"], first=0) == ([*"pqr"], {"a": "p", "b": "r"})


@pytest.mark.parametrize(
    ("options", "label"),
    [(["option_b", "option_a"], "letter"), (["option_a", "option_b"], "option_a"), ("scores", "option_a")],
)
def test_options_that_are_named_otherwise(tmp_path, options, label):
    write_csv(
        tmp_path / "t.csv",
        [
            ["q", "option_a", "option_b", "letter", "scores"],
            ["Where?", "Paris", "Rome", "A", '{"Paris": 1, "Rome": 0}'],
        ],
    )
    [found] = Built(tmp_path, {"test/a": table(state="q", options=options, label=label)}).read("test")
    assert (found["label"], set(found["question"]["criteria"])) == ("Paris", {"Paris", "Rome"})


def test_the_check_sees_a_leaked_field(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "decontaminate", lambda *_: None)
    monkeypatch.setattr(
        selection,
        "find_near",
        lambda *_: pl.DataFrame(schema={"row": pl.UInt32, "matched": pl.UInt32, "similarity": pl.Float64}),
    )
    with pytest.raises(RunFailed, match="train has 1 row with a field that test claims"):
        pairs(tmp_path, [(FERRY, "Yes.")], [(FERRY, "No.")])


def test_a_passage_with_its_own_question(tmp_path):
    rows = [[FERRY, "Did it leave {early}?", "true", "test"], [FERRY, "Was it empty?", "false", "train"]]
    rows += [["Bread is sold.", asked, "true", "train"] for asked in ("Is it?", "Is bread sold?", "")]
    write_csv(tmp_path / "t.csv", [["passage", "Asked", "y", "split"], *rows])
    keys = table(question={"type": "noul", "instructions": r"{asked}"}, state="passage", label="y")
    built = Built(tmp_path, {f"{fold}/a": keys | {"where": {"split": fold}} for fold in ("test", "train")})
    asked = [{each["question"]["instructions"] for each in built.read(fold)} for fold in ("test", "train")]
    assert asked == [{"Did it leave {early}?"}, {"Is it?", "Is bread sold?"}]
    assert built.dropped == {"t:2": ("contaminated_state", "t:1"), "t:5": ("invalid", None)}


def test_braces_that_name_no_column_are_text(tmp_path):
    write_csv(tmp_path / "t.csv", [["text", "y"], ["one", "yes"]])
    instructions = r'Is \frac{top}{low} in {1, 2} or {x}, as in {"a": {"b": 1}}?'
    built = Built(
        tmp_path, {"test/a": table(question={"type": "noul", "instructions": instructions}, state="text", label="y")}
    )
    assert built.read("test")[0]["question"]["instructions"] == instructions
