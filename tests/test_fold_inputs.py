"""Rows, adapters and recipes, well and badly written."""

import gzip
import json
import shutil

import polars as pl
import pytest
from recipes import YES_NO, Built, choice, row

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.folds import blocks
from analysis_lib.folds.adapters import register_adapter
from analysis_lib.folds.build import build

pytestmark = pytest.mark.filterwarnings("ignore:.*(is empty|no state)")
SCALE = {"type": "score", "instructions": "How much?", "criteria": ["low", "middling", "high"]}
TABLE = {"adapter": "table", "paths": ["t.csv"], "columns": {"state": "text", "label": "y"}}
INVALID = [
    ({"label": 1}, "label has the wrong type"),
    ({"label": None}, "label is missing"),
    ({"question": SCALE, "label": True}, "label has the wrong type"),
    ({"question": SCALE, "label": 1.0}, "label has the wrong type"),
    ({"question": SCALE, "label": -1}, "label is not an option"),
    ({"question": SCALE, "label": 1, "target": True}, "target is not an option"),
    ({"question": SCALE, "label": 1, "target": [0.5, 0.5]}, "target is not an option"),
    ({"question": SCALE, "label": 1, "target": [False, True, False]}, "target is not an option"),
    ({"question": SCALE, "label": 1, "target": [-0.5, 1, 0.5]}, "target is not an option"),
    ({"question": SCALE, "label": 1, "target": [0.3, 0.3, 0.3]}, "target does not sum to 1"),
    ({"question": SCALE | {"criteria": ["only"]}, "label": 0}, "score criteria"),
    ({"question": choice("12"), "label": 1}, "label has the wrong type"),
    ({"question": choice("a"), "label": "a"}, "choice criteria"),
    ({"question": choice(map(str, range(256))), "label": "0"}, "choice criteria"),
    ({"question": YES_NO | {"type": ["noul"]}}, "type is not"),
    ({"question": YES_NO | {"instructions": " "}}, "instructions"),
    ({"question": YES_NO | {"criteria": {"maybe": "x"}}}, "noul criteria"),
    ({"target": float("nan")}, "target is not a bool"),
    ({"target": [0.5, 0.5]}, "target is not a bool"),
    ({"state": " \u200b"}, "state is missing"),
    ({"state": None}, "state is missing"),
    ({"state": {"x": [float("inf")]}}, "a value is NaN"),
    ({"state": "cut \ud83d"}, "text has half"),
    ({"suite": "\ud83d"}, "text has half"),
    ({"family": ["a"]}, "id, suite, family"),
]


def test_invalid_rows_are_counted_by_reason(tmp_path):
    rows = [row(f"r{at}") | changes for at, (changes, _) in enumerate(INVALID)]
    built = Built(tmp_path, {"test/a": rows, "train/a": [row("t", "cut"), row("u")]})
    *dropped, leaked = built.read("dropped")
    for line, (each, (_, reason)) in enumerate(zip(dropped, INVALID, strict=True), 1):
        assert (each["detail"][: len(reason)], each["line"]) == (reason, line)
    assert built.parts["test/a"]["invalid_reasons"]["label has the wrong type"] == 4
    assert (leaked["id"], built.ids()) == ("t", ["u"])


def test_values_come_out_as_they_went_in(tmp_path):
    states = [{"z": 1, "a": [1.0, True, None, "007"]}, {"z": "1"}, [10**30], "line\u2028break\x85 é", 7, {"source": {}}]
    rows = [row(f"r{at}", state, question=choice("ba"), label="a", target="b") for at, state in enumerate(states)]
    built = Built(
        tmp_path,
        {"test/p": rows + [{"id": 5, "state": "bare", "question": YES_NO, "label": False, "source": {"url": "u"}}]},
    )
    bare, *found = sorted(
        map(json.loads, (built.out / "test.jsonl").read_text("utf-8").splitlines()), key=lambda each: each["id"]
    )
    source = {"dataset": "d", "panel": "p"}
    expected = [{name: each[name] for name in bare if name != "source"} | {"source": source} for each in rows]
    assert json.dumps(found) == json.dumps(expected)
    assert (bare["suite"], bare["target"], bare["source"]) == (
        "p",
        False,
        {"dataset": "mine", "panel": "p", "url": "u"},
    )


SAVED = {
    "windows": lambda lines: "\ufeff" + "\r\n\r\n".join(lines),
    "indented late": lambda lines: "\n".join(lines[:-1]) + "\n  " + lines[-1],
    "joined": lambda lines: "\n\ufeff".join(lines),
    "array": lambda lines: f"[{','.join(lines)}]",
    "keys": lambda lines: "\n".join(lines).replace('"state"', '"State "'),
    "utf-16": lambda lines: "\n".join(lines).encode("utf-16"),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_rows_as_people_save_them(tmp_path, monkeypatch, how):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 500)
    rows = [{"state": f"é {at}", "question": YES_NO, "label": True} for at in range(30)]
    clean, saved = Built(tmp_path / "clean", {"train/a": rows}), SAVED[how](list(map(json.dumps, rows)))
    (tmp_path / "train-a.jsonl").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert Built(tmp_path, {"train/a": {"paths": ["*.jsonl"]}}, workers=2).read("train") == clean.read("train")


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"id": 1, "id": 2}', "appears twice"), ('{"id": ', "not valid JSON"), ("[1]", "JSON object")],
)
def test_a_broken_line_is_refused_since_it_cannot_be_claimed(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row('a'))}\n{line}\n")
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        Built(tmp_path, {"test/a": {"paths": ["rows.jsonl"]}})


def test_a_suite(tmp_path):
    questions = {"a": YES_NO | {"label": True}, "b": SCALE | {"label": 2}, "c": SCALE | {"label": 3}}
    meta = {"id": "r", "source": "web", "group_id": 4}
    records = [{"state": "one", "questions": questions, "_meta": meta}, {"state": "two", "questions": []}]
    built = Built(
        tmp_path,
        {"test/a": (records, {"adapter": "suite"}), "train/a": [row("t", "Two"), row("u", family="4", source=None)]},
    )
    found = {
        (each["id"], each["suite"], each["family"], each["target"], *each["question"]) for each in built.read("test")
    }
    assert found == {(name, "web", "4", target, *YES_NO) for name, target in [("r:a", True), ("r:b", 2)]}
    assert (list(built.dropped), built.ids()) == (["r:c", "test-a:2", "t", "u"], [])


def test_a_table_is_the_same_in_every_format(tmp_path):
    table = pl.DataFrame(
        {"text": list("abcde"), "y": [1.0, 2.25, 2.5, 3.5, 2.0], "keep": [True] * 4 + [False], "n": range(5)}
    )
    table.write_parquet(tmp_path / "t.parquet"), table.write_ndjson(tmp_path / "t.jsonl")
    (tmp_path / "t.csv").write_text(
        "Text;Y;keep;n\na;1;TRUE;0\nb;2,25;true;1\nc; 2,50 ;True;2\nd;3,5;true;3\ne;2;false;4\n"
    )
    keys = TABLE | {
        "question": SCALE | {"first": 1},
        "where": {"keep": True},
        "columns": TABLE["columns"] | {"id": "n"},
    }
    for name in ("parquet", "jsonl", "csv"):
        built = Built(tmp_path / name, {"test/a": keys | {"paths": [f"../t.{name}"]}})
        found = {each["id"]: (each["label"], each["target"]) for each in built.read("test")}
        assert found == {"0": (0, 0), "1": (1, [0, 0.75, 0.25]), "2": (1, [0, 0.5, 0.5])}
        assert built.parts["test/a"]["invalid_reasons"] == {"label is not an option": 1}


@pytest.mark.filterwarnings("ignore:.*look alike")
def test_a_tables_options_are_the_whole_files_labels(tmp_path):
    (tmp_path / "t.csv").write_text("text,y,split\none,b,test\ntwo,007,train\nthree,B,train\nfour,,test\n")
    built = Built(
        tmp_path, {"test/a": TABLE | {"question": {"type": "choice", "instructions": "?"}, "where": {"split": "test"}}}
    )
    assert [list(each["question"]["criteria"]) for each in built.read("test")] == [["007", "B", "b"]]
    assert built.dropped == {"t:4": ("invalid", None)}


def test_labels_that_look_alike_are_warned_of(tmp_path):
    (tmp_path / "t.csv").write_text("text,y\none,Late\ntwo,late.\n")
    with pytest.warns(match="the labels 'Late', 'late.' look alike"):
        Built(tmp_path, {"test/a": TABLE | {"question": {"type": "choice", "instructions": "?"}}})


def test_an_adapter_of_ones_own(tmp_path):
    register_adapter(
        "halves", lambda record, options: ({"state": each, "question": YES_NO, **options} for each in record["pair"])
    )
    keys = {"adapter": "halves", "options": {"label": False}}
    assert Built(tmp_path / "a", {"train/a": ([{"pair": "xy"}], keys)}).ids() == ["train-a:1:1", "train-a:1:2"]
    with pytest.raises(InputError, match="line 1: the adapter 'halves' raised KeyError"):
        Built(tmp_path / "b", {"train/a": ([{}], keys)})


def test_questions_in_parquet_structs_are_refused(tmp_path):
    pl.DataFrame([row("a", question=choice("ab"), label="a")]).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="Store questions as JSON text"):
        Built(tmp_path, {"train/a": {"paths": ["t.parquet"]}})


NOUL = TABLE | {"question": {"type": "noul", "instructions": "So?"}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"paths": ["t.csv", "*.tsv"]}, r"'\*.tsv' matches no file"),
        ({"paths": ["$NO_SUCH_PLACE/t.csv"]}, "Set the variable NO_SUCH_PLACE"),
        ({"caps": 3}, "part 1: there is no setting 'caps'. Did you mean 'cap'"),
        ({"columns": {"state": "text", "lable": "y"}}, "no setting 'columns.lable'. Did you mean 'columns.label'"),
        ({"cap": True}, "cannot be true"),
        ({"cap": -1}, "cap must be"),
        ({"panel": ""}, "panel is empty"),
        ({"source_caps": {"a": {"b": 1}}}, "in quotes"),
        ({"fold": "dev"}, "fold must be 'test', 'development'"),
        ({"exclude_sources": ["("]}, "no regular expression"),
        ({"preselect_margin": 2}, "there is none"),
        ({"share": [0.5, 0.5]}, "share must be"),
        ({"adapter": "rows"}, "only for adapter"),
        ({"columns": {"state": "txt", "label": "y"}}, "t.csv, line 2: there is no column 'txt'.*Did you mean 'text'"),
        ({"where": {"y": ["yes", "nope"]}}, "no row has 'nope' in the column 'y'"),
        ({"where": {"y": "YES"}}, "line 2: y is 'yes', and where has 'YES'"),
        ({"where": {"y": "no"}}, "no row of t.csv has"),
        ({"question": {"type": "choice", "instructions": "?"}}, "The column 'y' has 1 labels"),
        ({"columns": {"state": 1, "label": 2}}, "only with header = false"),
        ({"columns": {"state": 0, "label": 1}, "header": False}, "positions count from 1"),
        ({"columns": {"state": "question", "label": "answer"}}, "set header = false"),
        ({"columns": {"state": ["text", "y"], "label": "y"}}, "'y' is the label"),
        ({"columns": {"state": "text", "label": "y", "options": "text"}}, "the question is a choice"),
        ({"question": {"type": "noul", "instructions": "Is it {y}?"}}, "which is the answer"),
        ({"question": {"type": "noul", "instructions": "{txet}"}}, "quote 'txet', which is no column"),
        ({"family_pattern": "x"}, "needs columns.family"),
        ({"family_pattern": "x", "columns": TABLE["columns"] | {"family": "text"}}, "matches no cell"),
        ({"question": {"type": "score", "instructions": "?"}}, "score criteria are not"),
    ],
)
def test_a_faulty_recipe_is_refused(tmp_path, keys, message):
    (tmp_path / "t.csv").write_text("text,y\none,yes\n")
    with pytest.raises(InputError, match=message):
        Built(tmp_path, {"test/a": NOUL | keys})


def test_a_repeated_panel_is_refused_and_an_empty_part_is_reported(tmp_path):
    with pytest.raises(InputError, match="test/a is repeated"):
        Built(tmp_path, {"test/a": [], "test/b": ([], {"panel": "a"})})
    with pytest.warns(match="train/a is empty: 1 loaded, and dropped: 1 contaminated. To split"):
        Built(tmp_path, {"test/a": [row("a")], "train/a": [row("a")]})


def test_a_table_with_only_a_header_is_said_to_have_no_row(tmp_path):
    shutil.copytree(sample_path("questions"), tmp_path / "questions")
    (tmp_path / "questions/tickets.csv").write_text("text,team,split\n")
    with pytest.raises(InputError, match="tickets.csv has no row with a 'team'"):
        build(tmp_path / "questions/recipe.toml", tmp_path / "built")
