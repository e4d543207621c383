"""Near copies go, and templated sets stay."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes import Built, row

from analysis_lib.core.files import sample_path
from analysis_lib.core.tables import read_rows
from analysis_lib.folds.build import build
from analysis_lib.folds.results import read_folds
from analysis_lib.folds.similarity import CopyIndex, WordIndex, nearest, similarity
from analysis_lib.folds.templates import Templates

PREAMBLE = (
    "You are sitting an examination in general knowledge. Read each item below with care, weigh every possibility, "
    "ignore whatever seems irrelevant, and then give the single best answer without explaining how you came by it, "
    "since only that final choice will be marked by us today. Question: "
)
DIGITS = "0123456789"
WORDS = [first + second for first in ("ba", "do", "fi", "ku", "lem", "nor", "pra") for second in "glmnprvxz"]


def drawn(generator, tokens, count):
    return " ".join(generator.choices(tokens, k=count))


TEMPLATES = {
    "preamble": lambda draw: PREAMBLE + draw(WORDS, 5),
    "examples": lambda draw: "Q: 2 + 3 A: 5. Q: 7 - 1 A: 6. Q: 4 * 2 A: 8. Q: 9 / 3 A: 3. Q: " + draw("123456789+-", 5),
    "brackets": lambda draw: "Close the brackets. Input: " + draw("()[]{}<>", 12),
    "bits": lambda draw: draw("01", 24),
    "digits": lambda draw: draw(DIGITS, 30),
    "truth": lambda draw: draw(["True", "False", "and", "or", "not"], 8),
    "sums": lambda draw: "Ann pays {} for each of {} pears at the market. How much is that?".format(
        *draw(DIGITS, 2).split()
    ),
    "moves": lambda draw: "Do you return? " + draw(["Turn left.", "Turn right.", "Take a step.", "Turn around."], 6),
    "records": lambda draw: {name: draw(WORDS[:3], 1) for name in ("hue", "size", "shape", "kind", "age", "use")},
}


def fates(folder, test, train, **settings):
    sides = ([row(f"{side}{at}", state) for at, state in enumerate(own)] for side, own in (("t", test), ("r", train)))
    return Built(folder, dict(zip(["test/a", "train/a"], sides, strict=True)), **settings).dropped


@pytest.mark.parametrize("claims", [6, 60])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templated_set_survives(tmp_path, name, claims):
    generator = random.Random(0)
    states = (TEMPLATES[name](lambda *given: drawn(generator, *given)) for _ in range(claims * 4))
    states = list({str(state): state for state in states}.values())
    assert fates(tmp_path, states[:claims], states[claims:]) == {}


def test_templates_survive_among_prose_and_copies_under_them_do_not(tmp_path):
    generator = random.Random(1)
    test, train = ([drawn(generator, WORDS, 12) for _ in range(300)] for _ in range(2))
    for number in range(20):
        lead = drawn(generator, WORDS, 60)
        for side in (test, train):
            side += [f"{lead} {drawn(generator, WORDS, 6)}" for _ in range(4)]
        train[number] = f"{test[-1]} please"
    train[20] = f"hello {test[0]}"
    expected = {f"r{number}": ("near_duplicate", f"t{303 + 4 * number}") for number in range(20)}
    assert fates(tmp_path, test, train) == expected | {"r20": ("near_duplicate", "t0")}


def test_a_slip_in_a_shared_passage_does_not_hide_a_copied_question(tmp_path):
    test = [PREAMBLE + each for each in ("Which river flows past Perth?", "Who wrote it?", "Do owls swim?")]
    train = [test[0].replace("weigh", "weight"), f"Read this: {test[0]}", test[0].replace("Perth", "Leith")]
    assert fates(tmp_path, test, train) == dict.fromkeys(["r0", "r1"], ("near_duplicate", "t0"))


def test_a_lone_claim_of_a_template_drops_only_its_copy(tmp_path):
    train = [f"{PREAMBLE}{each}" for each in ("Who wrote it?", "Where is Lima?", "Do owls swim?", "Is tin soft?")]
    train.append(f"{PREAMBLE}So which river flows past Perth?")
    assert fates(tmp_path, [f"{PREAMBLE}Which river flows past Perth?"], train) == {"r4": ("near_duplicate", "t0")}


@pytest.mark.parametrize("copies", [3, 12, 40])
def test_a_claim_that_was_copied_often_is_no_template(tmp_path, copies):
    train = [" ".join([*WORDS[:at], f"other{at}", *WORDS[at + 1 : 40]]) for at in range(copies)]
    assert len(fates(tmp_path, [" ".join(WORDS[:40])], [*train, "something else"])) == copies


@pytest.mark.parametrize(
    "pair",
    [
        ("1 + 2 * 3", "3 + 2 * 1"),
        ("( [ ] ) { }", "[ ( ) ] { }"),
        ("x < y", "y < x"),
        ("The tourist thanked the banker.", "The banker thanked the tourist."),
        ("not False and True or False", "not True and False or True"),
        (PREAMBLE + "4 - 9 + 2", PREAMBLE + "9 - 4 + 2"),
        (PREAMBLE + "( ( ) [ ] )", PREAMBLE + "( [ ( ) ] )"),
        ("The reading on the dial was -5 degrees this morning", "The reading on the dial was 5 degrees this morning"),
        ("The tank holds 1.5 litres when it is full", "The tank holds 15 litres when it is full"),
    ],
)
def test_formulas_differ_even_with_no_other_state_to_learn_from(tmp_path, pair):
    assert fates(tmp_path, pair[:1], pair[1:]) == {}


@pytest.mark.parametrize(("action", "kept", "listed"), [("report", 4, 2), (None, 1, 2), ("off", 4, 0)])
def test_actions(tmp_path, action, kept, listed):
    test = [row("t1", "how do I top up my card"), row("t2", "明日の朝までに荷物を届けてください", label="bad")]
    train = [row("a", "how can I top up my card"), row("b", "how do I top up my new card", "f"), row("c", family="f")]
    train += [row("d", "明日の朝までに荷物を届けてくださいね")]
    built = Built(tmp_path, {"test/a": test, "train/a": train}, near_duplicates={"action": action} if action else {})
    found = [(each["id"], each["matched"], each["similarity"]) for each in built.read("near_duplicates")]
    assert (len(built.ids()), found) == (kept, [("b", "t1", 7 / 8), ("d", "t2", 16 / 17)][:listed])


def test_a_threshold_asks_for_the_jaccard_similarity_of_words(tmp_path):
    found = fates(tmp_path, ["1 + 2 * 3", "it isn't so"], ["3 + 2 * 1", "it is so"], near_duplicates={"threshold": 0.5})
    assert found == {"r0": ("near_duplicate", "t0")}


@given(st.lists(st.frozensets(st.integers(0, 11)), min_size=2, max_size=30), st.sampled_from([0.3, 0.5, 0.7, 0.8, 1]))
def test_the_index_finds_what_brute_force_does(sets, threshold):
    half = len(sets) // 2
    index = WordIndex(sets[:half], threshold)
    for words in sets[half:]:
        similarities = [len(words & other) / max(len(words | other), 1) for other in sets[:half]]
        best = max(similarities)
        assert nearest(index.near(words)) == ((similarities.index(best), best) if best >= threshold else (-1, 0))


@pytest.mark.parametrize("seed", range(3))
def test_the_short_prefixes_of_templated_claims_miss_nothing(seed):
    generator, words = random.Random(seed), [word.encode() for word in WORDS]
    claims = [words[:30] * (at % 2) + generator.sample(words[30:], generator.randint(2, 14)) for at in range(60)]
    index, hits = CopyIndex(claims, templates := Templates(claims, [])), 0
    own = templates.own_pieces(claims)
    for state in map(list, claims * 3):
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(state) + 1)
            state[at : at + generator.randint(0, 1)] = generator.sample([*words, b"new"], generator.randint(0, 1))
        as_sets = [len({*state} & {*claim}) / len({*state, *claim}) for claim in claims]
        near = {at for at, claim in enumerate(claims) if min(as_sets[at], similarity(claim, own[at], state)) >= 0.8}
        assert {at for at, _ in index.near(state)} == near - {at for at in near if own[at] and sum(own[at]) < 4}
        hits += any(own[at] for at in near)
    assert hits > 20


def near_by_words(states, claims):
    sets = [set(re.findall(r"\w+", claim.lower())) for claim in claims]
    words = {name: set(re.findall(r"\w+", state.lower())) for name, state in states.items()}
    return {
        name
        for name, own in words.items()
        if any((shared := len(own & other)) / (len(own) + len(other) - shared) >= 0.8 for other in sets)
    }


@pytest.mark.slow
def test_banking77_against_brute_force(public_data, tmp_path):
    rows = {
        f"banking77:{at}": each.values for at, each in enumerate(read_rows(public_data / "questions/banking77.csv"), 1)
    }
    test, train = (
        {name: each["text"] for name, each in rows.items() if each["split"] == split} for split in ("test", "train")
    )
    near = near_by_words(train, test.values())
    keys = {"adapter": "table", "paths": [str(public_data / "questions/banking77.csv")]}
    keys |= {"columns": {"state": "text", "label": "category"}, "question": {"instructions": "Which?"}}
    parts = {f"{fold}/a": keys | {"where": {"split": fold}} for fold in ("test", "train")}
    plain = Built(tmp_path, parts, workers=2, near_duplicates={"threshold": 0.8})
    assert len(near) == 611 and near <= set(plain.ids("near_duplicates"))
    assert {plain.dropped[name][0] for name in set(plain.ids("near_duplicates")) - near} <= {"contaminated_state"}

    build(sample_path("questions/banking77.toml"), tmp_path / "shipped")
    left = {each["id"] for each in read_folds(tmp_path / "shipped").rows("train")}
    assert len(left) > 8000 and not near & left


@pytest.mark.slow
def test_published_arithmetic_and_word_problems_survive(public_data, tmp_path):
    sums = [
        each.values["input"] for each in read_rows(public_data / "cots/bigbench_mistake_multistep_arithmetic.jsonl")
    ]
    problems = [
        PREAMBLE * 3 + each.values["question"] for each in read_rows(public_data / "questions/gsm8k_test.jsonl")
    ]
    states = list(dict.fromkeys(sums + problems))
    assert fates(tmp_path, states[::2], states[1::2]) == {}
