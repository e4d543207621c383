"""Building folds: what is dropped and why, against a plain reference and worked cases."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import unicodedata
from html import escape

import polars as pl
import pytest
from browser import lab_page
from fold_reference import FOLDS, normal_text, reference_build
from helpers import ROOT, read_jsonl, snapshot, wait_for, workbench, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from recipes import Built, choice, row, write_recipe

from analysis_lib.core.errors import InputError, RunFailed
from analysis_lib.core.files import sample_path
from analysis_lib.core.hashing import sha256_file
from analysis_lib.core.tables import read_rows
from analysis_lib.folds import blocks, decoding, matching, selection
from analysis_lib.folds.build import build, build_folds
from analysis_lib.folds.prompts import state_text
from analysis_lib.folds.results import read_folds
from analysis_lib.runner.verifying import verify_run
from analysis_lib.widgets import FoldExplorer

pytestmark = pytest.mark.filterwarnings("ignore:.*(is empty|preselected)")
SAME = [
    ("Where is my card?", "  where  IS my\tcard "),
    ("Hello, world.", "hello world"),
    ("It's a “top-up”…", "it’s a top up"),
    ("café", unicodedata.normalize("NFD", "CAFÉ")),
    ("ＡＢＣ１２ ｶﾞｰﾄﾞ", "abc12 ガード"),
    ("zero\u200bwidth\u00ad\ufeff", "zerowidth"),
    ("It isn’t O'Neil's", "it isnt oneils"),
    ("I'm sure we don't", "i 'm sure we do n't"),
    ("She can't go", "she can t go"),
    ("$1,000,000.50 or 1,00,000", "$1000000.50 or 100000"),
    ("Crème brûlée in Łódź, İzmir", "creme brulee in lodz izmir"),
    ("ΚΑΦΕΣ ещё", "καφές еще"),
    ("Straße ﬁn", "STRASSE fin"),
    ("x < y", "x<y"),
    ("Wait – I lost it", "wait—I lost it"),
    ("кто-то", "Кто то"),
    ("−5", "-5"),
    ("鶴は、 飛ぶ。", "鶴は飛ぶ"),
    ("❤️", "❤"),
    ("यह क्या है।", "यह क्या है"),
    ({"a": 1, "b": ["X."]}, {"b": ["x"], "a": 1.0}),
    ({"a": 1, "b": 2}, '{"b":2,"a":1}'),
]
DIFFERENT = [
    *[
        ("-5", "5"),
        ("1.5", "15"),
        ("1.5", "1 5"),
        (".5", "5"),
        ("1,5", "15"),
        ("x<y", "x>y"),
        ("C++", "C#"),
        ("C++", "C"),
    ],
    *[("😀", "😡"), ("👍🏻", "👍🏿"), ("कि", "की"), ("कल", "काल"), ("か", "が"), ("bạn bán", "ban ban"), ("ที่", "ที")],
    *[("()", "[]"), ("([])", "([)]"), ("{}", "[]"), ("...", "?!"), ("x != y", "x = y"), ("if (!x)", "if (x)")],
    *[("2³", "23"), ("5 - 3", "5 3"), ("3:4", "3 4"), ("$5", "£5"), ("50%", "50"), ("not able", "notable")],
    *[
        ("0,125", "0125"),
        ("1.000", "1000"),
        ("1,0000", "10000"),
        ("мой", "мои"),
        ("x ≠ y", "x = y"),
        ("x̄ = 1", "x = 1"),
    ],
    *[("return !done", "return done"), ("a[1:]", "a[:1]"), ("f'(x)", "f(x)"), ("price - tax", "price, tax")],
    *[("eˣ", "ex"), ("10₂", "102"), ("α-β", "α β"), ("is -inf", "is inf"), ("AB- blood", "AB blood"), ("१.५", "१ ५")],
    *[({"a": 1}, {"a": True}), ({"a": 1}, {"a": "1"}), ([1, 2], [2, 1]), ({"a": "b", "c": "d"}, {"a": "d", "c": "b"})],
]


def test_what_matches_and_what_stays_distinct(tmp_path):
    for pair in SAME + DIFFERENT:
        assert (matching.normal_state(pair[0]) == matching.normal_state(pair[1])) == (pair in SAME), pair
    sides = ([row(f"{side}{at}", pair[side]) for at, pair in enumerate(SAME)] for side in (0, 1))
    built = Built(tmp_path, dict(zip(["test/a", "train/b"], sides, strict=True)))
    assert built.dropped == {f"1{at}": ("contaminated_state", f"0{at}") for at in range(len(SAME))}


@given(
    st.lists(
        st.text("abZ19_ .,:!-=([]'\n", max_size=6)
        | st.sampled_from(["²", "鶴", "😀", "Ａ", "\u200d", "—", "–", "。", " कि ", "é", "’s", ",000", " n't"])
    )
)
def test_the_normal_form_is_the_references(pieces):
    assert matching.normal_text("".join(pieces)).decode() == normal_text("".join(pieces))


def random_parts(seed, size=120):
    generator, numbers = random.Random(seed), iter(range(10**6))

    def one():
        state = generator.choice(["Item {}.", "item {}", "ITEM  {}!", "-{}"]).format(generator.randrange(size * 3))
        more = generator.choice(
            [
                {"label": generator.choice([True, False, False, 1])},
                {"label": True, "target": generator.choice([0.25, 0.5, 1.5])},
                {"question": choice(generator.sample("xyz", 3)), "label": generator.choice("xxyzw")},
                {"question": choice(generator.sample("xyz", 3)), "label": "x", "target": [0.5, 0.125, 0.375]},
            ]
        )
        suite, dataset = generator.choice(["web/a", "web/b", "books", "old", "news"]), generator.choice("de")
        state = {"text": state, "n": 1} if generator.random() < 0.2 else state
        return row(
            f"r{next(numbers)}",
            state,
            f"f{generator.randrange(size * 3)}",
            suite=suite,
            source={"dataset": dataset},
            **more,
        )

    caps = {"source_caps": {"web": size // 4, "web/a": size // 10}, "per_source_cap": size // 6, "cap": size // 2}
    return {
        "train/a": ([one() for _ in range(size * 5)], caps),
        "test/a": ([one() for _ in range(size // 4)], {"cap": size // 10, "exclude_sources": ["^ol"]}),
        "development/a": [one() for _ in range(size // 6)],
        "development/b": [one() for _ in range(size // 6)],
        "temperature/a": ([one() for _ in range(size // 4)], {"per_source_cap": 3}),
        "train/b": [one() for _ in range(size * 6)],
    }


@pytest.mark.parametrize("seed", range(4))
def test_a_build_equals_the_reference(tmp_path, seed):
    built = Built(tmp_path, random_parts(seed))
    reference_build(built.recipe, tmp_path / "plain")
    for fold in FOLDS:
        ours, theirs = (
            {each["id"]: each for each in rows}
            for rows in (built.read(fold), read_jsonl(tmp_path / f"plain/{fold}.jsonl"))
        )
        assert ours and json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)
    dropped = read_jsonl(tmp_path / "plain/dropped.jsonl")
    assert built.dropped.keys() == {each["id"] for each in dropped}
    for name, counts in built.parts.items():
        for stage in ("invalid", "contaminated", "duplicates", "over_cap"):
            assert counts[stage] == sum((each["part"], each["stage"]) == (name, stage) for each in dropped)
    assert {"merged", "duplicate", "copy_of_earlier_part", "family_of_contaminated"} <= {
        why for why, _ in built.dropped.values()
    }


def test_the_bytes_do_not_depend_on_order_workers_blocks_or_locale(tmp_path, monkeypatch):
    parts = random_parts(9)
    parts["train/b"] += [row("twin", "one"), row("twin", "two"), row("twin", "three", "twin")]
    first = Built(tmp_path / "first", parts)
    rows, other = random.Random(0).sample(parts["train/b"], len(parts["train/b"])), tmp_path / "other"
    recipe = write_recipe(other, parts | {"train/b": {"paths": ["é.jsonl", "Z*.jsonl", "*.json", "é.*"]}})
    write_jsonl(other / "é.jsonl", rows[:300]), write_jsonl(other / "Z.jsonl", rows[300:600])
    (other / "a.json").write_text(json.dumps(rows[600:], indent=1))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3000)
    build(recipe, tmp_path / "forked", workers=3)
    program = "import sys; from analysis_lib.folds.build import build; build(*sys.argv[1:])"
    subprocess.run(
        [sys.executable, "-c", program, recipe, tmp_path / "plain"],
        env=os.environ | {"LC_ALL": "C", "PYTHONHASHSEED": "1"},
        check=True,
    )
    assert snapshot(tmp_path / "forked", "*.jsonl") == snapshot(tmp_path / "plain", "*.jsonl")
    assert snapshot(tmp_path / "forked", "[td]e*.jsonl") == snapshot(first.out, "[td]e*.jsonl")
    assert (tmp_path / "forked/train.jsonl").read_bytes() == (first.out / "train.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"cap": 0}, {}),
        ({"cap": 1, "preselect_margin": 1}, {}),
        ({}, {"limit": 4}),
        ({}, {"base_model": sample_path("rwkv7"), "max_input_tokens": 130}),
    ],
)
def test_every_row_of_an_evaluation_source_is_claimed(tmp_path, keys, options):
    fillers = [row(f"filler{at}", f"x{at}") for at in range(4)]
    held = [row("a", "a long state " * 9), row("b", label="yes"), row("c", question=None), row("x", suite="excluded")]
    train = [row("t1", held[0]["state"]), row("t2", "State of B"), row("t3", "new", "c"), row("t4", "state of x", "x")]
    built = Built(
        tmp_path, {"temperature/a": (fillers + held, keys | {"exclude_sources": ["clud"]}), "train/b": train}, **options
    )
    assert (built.ids(), built.parts["temperature/a"]["claimed"]) == (["t4"], 7)
    assert [built.dropped[name][1] for name in ("t1", "t2", "t3")] == ["a", "b", "c"] and "x" not in built.dropped


def test_a_contaminated_row_takes_its_family_from_every_part(tmp_path):
    elsewhere = row("other", family="f", source={"dataset": "another"})
    built = Built(
        tmp_path,
        {
            "test/a": [row("t", "leak")],
            "train/a": [row("kin", family="f"), elsewhere],
            "train/b": [row("bad", "Leak", "f", label=3)],
        },
    )
    assert (built.ids(), built.dropped) == (
        ["other"],
        {"kin": ("family_of_contaminated", "bad"), "bad": ("invalid", None)},
    )


def test_copies_merge_by_option_in_train_and_stay_in_evaluation(tmp_path):
    def copies(prefix):
        return [
            row(f"{prefix}1", prefix, question=choice("xy"), label="x"),
            row(f"{prefix}2", f"{prefix}!", question=choice("yx"), label="y", target=[0.75, 0.25]),
            row(f"{prefix}3", prefix, question=choice("yx"), label="y"),
            *(
                row(f"{prefix}{4 + at}", prefix, label=label, target=target)
                for at, (label, target) in enumerate([(True, 0.5), (False, False)])
            ),
        ]

    built = Built(tmp_path, {"test/a": copies("e"), "train/a": copies("t")})
    found = {each["id"]: (each["label"], each["target"], each["source"]["merged_ids"]) for each in built.read("train")}
    assert found == {"t1": ("y", [1.25 / 3, 1.75 / 3], ["t1", "t2", "t3"]), "t4": (False, 0.25, ["t4", "t5"])}
    assert len(built.ids("test")) == 5 and built.manifest["summary"]["train"]["soft_targets"] == 2


def test_options_that_differ_only_in_punctuation_are_not_merged(tmp_path):
    texts = ["Let's eat, Grandma.", "Let's eat Grandma."]
    asked = [choice("AB") | {"criteria": dict(zip("AB", each, strict=True))} for each in (texts, texts[::-1])]
    rows = [
        row(label, "Which is kind?", question=question, label=label)
        for label, question in zip("AB", asked, strict=True)
    ]
    assert Built(tmp_path, {"train/a": rows}).ids() == ["A", "B"]


def test_preselection_numbers_records_alike_in_both_passes(tmp_path):
    lines = [json.dumps(row(f"r{at}")) + "\n" * (at != 3) for at in range(40)]
    (tmp_path / "joined.jsonl").write_text("".join(lines))
    keys = {"paths": ["../joined.jsonl"], "cap": 5}
    whole, part = (Built(tmp_path / f"{len(more)}", {"train/a": keys | more}) for more in ({}, {"preselect_margin": 2}))
    assert (part.ids(), len(part.dropped)) == (whole.ids(), 35)


def test_what_the_recipe_cannot_have_meant_is_reported(tmp_path):
    rows = [row(f"r{at}", suite="ab"[at % 2], label=at % 2 == 0 or at % 10 == 1 or 0) for at in range(200)]
    caps = {"per_source_cap": 20, "preselect_margin": 1.5, "source_caps": {"typo": 1}}
    test = [row("t", family=17.0), row("u") | {"state": None}, row("v")]
    with pytest.warns() as warned:
        built = Built(tmp_path, {"test/a": test, "train/a": (rows, caps), "train/b": [row("kin", family=17)]})
    said = " ".join(str(each.message) for each in warned)
    assert all(words in said for words in ("Raise preselect_margin", "starts with 'typo'", "1 row with no state"))
    assert built.dropped["kin"] == ("contaminated_family", "t")


def test_a_colliding_id_is_renamed_and_counted(tmp_path):
    built = Built(tmp_path, {"test/a": [row("1", "a", "a")] * 2, "train/a": [row("1", "b", "b"), row("2")]})
    ids = built.ids("test") + built.ids()
    assert [re.sub("~[0-9a-f]{8}$", "~", each) for each in ids] == ["1", "1~", "1~", "2"] and len(set(ids)) == 4
    assert [counts["renamed_ids"] for counts in built.parts.values()] == [1, 1]


def test_a_new_row_or_part_moves_only_the_cut_off(tmp_path):
    rows = [row(f"r{at}") for at in range(200)]
    before = set(Built(tmp_path / "a", {"train/a": (rows, {"cap": 50})}).ids())
    after = set(Built(tmp_path / "b", {"test/b": [row("t")], "train/a": ([row("new"), *rows], {"cap": 50})}).ids())
    assert len(after) == 50 and after - before <= {"new"}
    assert len(before & set(Built(tmp_path / "c", {"train/a": (rows, {"cap": 50})}, seed=1).ids())) < 25


def test_shares_split_a_source_by_family(tmp_path):
    rows = [row(f"r{at}", family=f"f{at // 2}") for at in range(400)]
    built = Built(tmp_path, {"test/a": (rows, {"share": [0, 0.25]}), "train/a": (rows, {"share": [0.25, 1]})})
    assert not built.dropped and len(built.ids("test")) + len(built.ids()) == 400 and 70 < len(built.ids("test")) < 130


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_preselection_decodes_little_and_selects_the_same(tmp_path, monkeypatch, suffix):
    rows = [row(f"r{at}", family=f"f{at // 2}", suite="ab"[at % 4 // 2], label=bool(at % 9) or 0) for at in range(600)]
    caps = {"source_caps": {"a": 20}, "per_source_cap": 10}
    whole = Built(tmp_path / "whole", {"train/a": (rows, caps)})
    write_jsonl(tmp_path / "rows.jsonl", rows)
    flat = [each | {name: json.dumps(each[name]) for name in ("question", "label")} for each in rows]
    pl.DataFrame(flat).write_parquet(tmp_path / "rows.parquet")
    seen, plain = set(), decoding.state_key
    monkeypatch.setattr(decoding, "state_key", lambda text: seen.add(text) or plain(text))
    part = Built(tmp_path, {"train/a": caps | {"paths": [f"rows.{suffix}"], "preselect_margin": 3}})
    assert part.read("train") == whole.read("train") and len(seen) == 90
    assert (part.parts["train/a"]["not_preselected"], len(part.dropped)) == (510, len(whole.dropped))


def test_tokens_are_counted_through_the_template_before_the_cap(tmp_path, tokenizer, monkeypatch):
    tokenizer.save_pretrained(tmp_path / "base")
    rows = [row(f"r{at}", f"{at} " + "long " * (at % 3 == 0) * 99) for at in range(600)]
    built = Built(tmp_path, {"train/a": (rows, {"cap": 390})}, tmp_path / "base", workers=2, max_input_tokens=120)
    counts = []
    for each in built.read("train"):
        text = f"{each['state']}\n\nIs it so?\nX. no\nY. yes\n\n"
        text += "Reply with only the code that stands before the right option."
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        counts.append(len(ids))
        assert each["source"]["input_tokens"] == len(ids)
    summary = built.manifest["summary"]["train"]
    assert (len(counts), summary["dropped_over_max_tokens"]) == (390, 200)
    assert [summary["input_tokens"][name] for name in ("p50", "max", "total")] == [
        sorted(counts)[194],
        max(counts),
        sum(counts),
    ]


def test_a_finished_build_is_never_overwritten(tmp_path):
    built = Built(tmp_path, {"train/a": [row("a")]})
    before = snapshot(built.out)
    assert build(built.recipe, built.out, workers=2) == built.manifest
    with pytest.raises(InputError, match="never overwritten"):
        build_folds(built.recipe, built.out, overwrite=True)
    write_jsonl(tmp_path / "train-a.jsonl", [row("b")])
    with pytest.raises(InputError, match="It differs in: inputs"):
        build(built.recipe, built.out)
    assert snapshot(built.out) == before
    assert built.manifest["outputs_sha256"]["train.jsonl"] == sha256_file(built.out / "train.jsonl")


@pytest.mark.parametrize(
    ("stage", "stand_in", "message"),
    [
        ("decontaminate", None, "train has 1 row with a state that test claims, train has 1 row with a family"),
        ("deduplicate", None, "1 repeated question"),
        ("new_ids", {}, "1 repeated id"),
        ("passed_over", pl.Series([], dtype=pl.UInt64), "test/a has 2 rows under its cap of 0"),
    ],
)
def test_the_check_stops_a_faulty_build_and_the_next_one_finishes(tmp_path, monkeypatch, stage, stand_in, message):
    train = [
        row("a", "state of t"),
        row("b", family="u"),
        row("c", "same"),
        row("d", "same"),
        row("e", "1"),
        row("e", "2"),
    ]
    recipe = write_recipe(
        tmp_path, {"test/a": ([row("t"), row("u")], {"cap": 0}), "train/a": train}, near_duplicates={"action": "off"}
    )
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=message):
        patch.setattr(selection, stage, lambda *_: stand_in)
        build(recipe, tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.jsonl"))
    assert build(recipe, tmp_path / "out")["summary"]["train"]["questions"] == 3


def test_verify_finds_a_leak_that_the_hashes_were_made_to_fit(tmp_path):
    built = Built(tmp_path, {"test/a": [row("t", "secret")], "train/a": [row("a", "public")]})
    (path := built.out / "train.jsonl").write_text(path.read_text().replace("public", "Secret!"))
    built.manifest["outputs"]["train.jsonl"] = sha256_file(path)
    (built.out / "manifest.json").write_text(json.dumps(built.manifest))
    with pytest.raises(InputError, match="train has 1 row with a state that test claims"):
        verify_run(built.out)


def test_a_killed_build_leaves_no_worker_and_is_finished_by_the_same_command(tmp_path):
    recipe = write_recipe(tmp_path, {"train/a": [row(f"r{at}") for at in range(60_000)]})
    program = "import sys; from analysis_lib.folds.build import build; build(*sys.argv[1:], workers=2)"
    process = subprocess.Popen([sys.executable, "-c", program, recipe, tmp_path / "out"])
    wait_for(lambda: any(path.stat().st_size > 10**6 for path in (tmp_path / "out").glob(".*-tmp") if path.exists()))
    process.send_signal(signal.SIGKILL)
    process.wait()
    wait_for(lambda: subprocess.run(["flock", "-n", tmp_path / "out/.lock", "true"]).returncode == 0)
    assert build(recipe, tmp_path / "out")["summary"]["train"]["questions"] == 60_000
    assert not list((tmp_path / "out").glob(".*-tmp"))


@pytest.mark.parametrize(("version", "kept"), [(1, 4), (2, 2)])
def test_a_stored_build_opens_verifies_and_is_left_as_it_is(tmp_path, version, kept):
    folder = shutil.copytree(ROOT / f"tests/fixtures/folds_v{version}", tmp_path / "stored")
    before = snapshot(folder / "folds", "*.jsonl")
    build(folder / "recipe.toml", folder / "folds")
    assert "matches its manifest" in verify_run(folder / "folds") and snapshot(folder / "folds", "*.jsonl") == before
    built = read_folds(folder / "folds")
    assert (sum(1 for _ in built.rows("train")), built.manifest["format"]["version"]) == (kept, version)
    for each in read_jsonl(folder / "folds/dropped.jsonl"):
        assert built.find(each["id"]).select("kind", "matched_id").row(0) == (each["reason"], each["matched"])


def test_the_current_version_is_built_alike(tmp_path):
    build(ROOT / "tests/fixtures/folds_v2/recipe.toml", tmp_path)
    assert snapshot(tmp_path, "*.jsonl") == snapshot(ROOT / "tests/fixtures/folds_v2/folds", "*.jsonl")


def test_a_build_is_verified_by_the_rules_that_made_it(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/folds_v1/folds", tmp_path / "v1")
    manifest = json.loads((folder / "manifest.json").read_text())
    for fold, state in (("test", "It isn't here"), ("train", "it isnt here")):
        first, *rest = read_jsonl(path := folder / f"{fold}.jsonl")
        write_jsonl(path, [first | {"state": state}, *rest])
        manifest["outputs"][path.name] = sha256_file(path)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert "matches its manifest" in verify_run(folder)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"normaliser_version": 2}))
    with pytest.raises(InputError, match="train has 1 row with a state that test claims"):
        verify_run(folder)


def test_families_match_however_they_are_typed(tmp_path):
    same = [("Order-17", "order-17"), ("007", 7), (12, "12.0"), (13.0, "013"), ("doc_1 ", "DOC 01"), ("Zoë", "zoe")]
    different = [("-5", "5"), ("1.5", "15"), ("2.05", "2.5"), ("40", "4"), ("कल", "काल"), ("8-9", "89")]
    test, train = (
        [row(f"{side}{at}", family=pair[side]) for at, pair in enumerate(same + different)] for side in (0, 1)
    )
    built = Built(tmp_path, {"test/a": test, "train/a": train})
    assert built.dropped == {f"1{at}": ("contaminated_family", f"0{at}") for at in range(len(same))}


def test_a_recipe_with_no_name_takes_the_folders_and_builds_the_same_anywhere(tmp_path):
    rows = [row(f"r{at}", source=None) for at in range(40)]
    recipe = write_recipe(tmp_path, {"test/a": (rows, {"share": [0, 0.5]})})
    recipe.write_text(recipe.read_text().replace('name = "mine"', ""))
    assert [build(recipe, tmp_path / name)["name"] for name in ("one", "two")] == ["one", "two"]
    assert snapshot(tmp_path / "one", "*.jsonl") == snapshot(tmp_path / "two", "*.jsonl")
    assert "matches its manifest" in verify_run((tmp_path / "one").rename(tmp_path / "moved"))


def test_the_explorer_finds_every_row_with_its_cause(tmp_path):
    built = Built(tmp_path, random_parts(3, size=12), sample_path("rwkv7"), max_input_tokens=125)
    states = {each["id"]: each["state"] for path in tmp_path.glob("*.jsonl") for each in read_jsonl(path)}
    fates = built.dropped | {name: ("selected", None) for fold in FOLDS for name in built.ids(fold)}
    assert {"invalid", "too_long", "over_cap", "contaminated_family", "selected"} <= {why for why, _ in fates.values()}
    explorer = FoldExplorer(built.out)
    for name, (why, cause) in {fate[0]: (name, fate) for name, fate in fates.items()}.values():
        explorer.select(part="test/a", search=name.upper())
        found = explorer.frame("rows").row(0, named=True)
        assert (found["id"], found["kind"], found["matched_id"]) == (name, why, cause)
        assert found["matched_state"] == (cause and state_text(states[cause]))
        assert escape(found["why"]) in explorer._board.rows.html
        explorer.select(search=state_text(states[name]).swapcase())
        assert name in explorer.frame("rows")["id"]
    explorer.select(search="", part="train/a")
    assert len(explorer.frame("rows")) == built.parts["train/a"]["loaded"] - built.parts["train/a"]["selected"]


@pytest.mark.slow
def test_the_command_reports_and_shows_text_as_text(tmp_path):
    text = {"state": "<script>$x$</script>", "question": choice(["$a$", "<b>"]), "label": "$a$"}
    recipe = write_recipe(tmp_path, {"test/$<i>$": [row("t") | text], "train/a": [row("<u>") | text, row("b")]})
    assert workbench("run", "folds", "--recipe", recipe, "--out", tmp_path / "out").returncode == 0
    page = (tmp_path / "out/report.html").read_text()
    assert "No length filter ran" in page and "&lt;script&gt;$x$" in page
    explorer = FoldExplorer(tmp_path / "out")
    for shown in (page, explorer._board.rows.html, explorer._board.funnel.html):
        assert not re.search(r"<script>\$|<u>|\$<i>", shown)
    refused = workbench("run", "folds", "--recipe", recipe, "--out", tmp_path / "out", "--overwrite")
    assert (refused.returncode, "never overwritten" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_public_ratings_go_through_the_command_and_the_browser(public_data, tmp_path):
    assert workbench("run", "folds", "--recipe", sample_path("questions/emobank.toml"), cwd=tmp_path).returncode == 0
    assert workbench("verify", "reports/folds", cwd=tmp_path).returncode == 0
    ratings = {each.values["id"]: float(each.values["V"]) for each in read_rows(public_data / "questions/emobank.csv")}
    for each in (built := read_folds(tmp_path / "reports/folds")).rows("test"):
        target = each["target"] if isinstance(each["target"], list) else [at == each["target"] for at in range(5)]
        assert sum(at * share for at, share in enumerate(target, 1)) == pytest.approx(ratings[each["id"]])
    documents = [{re.sub(r"_\d+_\d+$", "", each["id"]) for each in built.rows(fold)} for fold in FOLDS]
    assert sum(map(len, documents)) == len(set.union(*documents)) and min(built.funnel["selected"]) > 700
    with lab_page(tmp_path, "folds", "reports/folds") as page:
        page.get_by_role("button", name="Next", exact=True).click()
        expect(
            page.get_by_text(f"Rows 9 to 16 of {built.funnel[-1, 'loaded'] - built.funnel[-1, 'selected']:,}")
        ).to_be_visible()
        page.locator(".wb-beside tr", has_text="merged").click()
        expect(page.locator(".wb-pairs td:first-child b")).to_have_text(["merged"] * 8)
        page.locator(".wb-funnel tr", has_text="test/valence").click()
        expect(page.get_by_text("No row was dropped so.")).to_be_visible()
        page.get_by_label("Fate", exact=True).select_option(label="all")
        page.get_by_label("Search", exact=True).fill(built.pairs.filter(kind="near_duplicate")[-1, "id"])
        page.keyboard.press("Enter")
        expect(page.locator(".wb-pairs td:first-child b").first).to_contain_text("near duplicate")
        page.locator(".wb-pairs tr[data-click]").first.click()
        expect(page.get_by_label("Search", exact=True)).to_have_value(
            built.pairs.filter(kind="near_duplicate")[-1, "matched_id"]
        )
        page.get_by_role("button", name="Save figure and CSV").click()
        expect(page.locator(".wb-status")).to_contain_text("Saved")
    assert pl.read_csv(tmp_path / "figure.csv").equals(built.funnel)


def test_an_exclusion_that_matches_nothing_is_warned_of(tmp_path):
    rows = [row("a", suite="gsm8k"), row("b", suite="web")]
    with pytest.warns(UserWarning, match="train/a: no suite matches 'gms8k', so"):
        built = Built(tmp_path, {"train/a": (rows, {"exclude_sources": ["gms8k", "we", "eb"]})})
    assert built.ids() == ["a"]
