"""Problems as benchmarks publish them, and answers as models write them."""

import csv

import pytest
from helpers import read_jsonl, write_jsonl

from analysis_lib.chains.grading import grade
from analysis_lib.chains.layouts import Fields
from analysis_lib.chains.math_checker import MathChecker
from analysis_lib.chains.problems import read_problems
from analysis_lib.core.errors import InputError


@pytest.fixture(scope="module")
def checker():
    with MathChecker() as checker:
        yield checker


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("9 * $2 = $18 a day.\n#### 18\nThe answer is: 18", "18", "2"),
        (r"She pays $\boxed{\$1,080.00}$ for 16.", "1080", "16"),
        (r"\boxed{3 \text{ cm}}", "3", "4"),
        (r"\boxed{60\%}", "60", "6"),
        (r"\boxed{\dfrac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}", r"\sqrt2"),
        (r"\boxed{x = -4}", "-4", "4"),
        (r"The roots are $\boxed{1}$ and $\boxed{2}$.", "2, 1", "2"),
        (r"\boxed{[1, 3)}", "[1,3)", "[1,3]"),
        (r"I thought \boxed{5}. No: it is \boxed{6}.", "6", "5"),
        (r"<think>\boxed{5}</think>It comes to 6.", "6", "5"),
        ("#### 1. Set up\nThere are 12 in all.", "12", "1"),
        ("It costs $5 and then $10, so he pays $15.", "15", "5"),
        ("So it takes **96 minutes** for 200 GB.", "96", "200"),
        ("So 4.", "4", "5"),
        ("The answer is １８.", "18", "8"),
        ("The answer is 18.", "１８", "１"),
        ("It falls to –7 degrees.", "7-", "7"),
        ("It takes 2½ hours.", "2.5", "2"),
        ("The answer is 0.5.", "½", "1"),
        ("The answer is 2³.", "8", "23"),
        ("The area is 12 m² in all.", "12", "2"),
        (r"\boxed{1\,234}", "1 234", "234"),
        ("So he pays 1\u202f234 euros.", "1234", "234"),
        ("The answer is 100000.", "1,00,000", "100"),
        ("It falls to -7 degrees.", "-7", "7"),
        ("There are 41 left. I hope that helps!", "41 apples", "14"),
        ("**Final Answer:**\n\n\\[\n2.5 \\times 10^{3}\n\\]", "2.5e3", "2.5"),
        ("<answer>3/4</answer>", "0.75", "3"),
        ("The answer is 12. That took 3 steps.", "12", "3"),
        ("Let me work out the answer:\n1. 16-3-4 = 9 eggs\n2. 9*2 = 18\nSo she makes $18.", "18", "1"),
        ("Answer: First, 16-7=9 eggs. Then 9*2 = 18. She makes $18.", "18", "9"),
        ("Answer: 18\nShe sells 9 eggs.", "18", "9"),
        ("The answer is **18** (9 eggs at $2 each).", "18", "2"),
        ("The answer is 18, not 20.", "18", "20"),
        ("The answer is 2 1/2 hours.", "2.5", "0.5"),
        ("**Answer:** 18 ✅", "18", "8"),
        ("The answer is 1.5 million.", "1500000", "1.5"),
        (r"\boxed{7 \text{ billion}}", "7e9", "7 million"),
        (r"\boxed{6.6\times10^{-34}}", "6.6e-34", r"1.6\times10^{-19}"),
        (r"\boxed{0.0000001}", "10^{-7}", "0.0000004"),
        (r"\boxed{b \cdot a}", "ab", "-ab"),
        (r"\boxed{52_9}", "52_{9}", "52_8"),
        (r"So $\boxed 5$.", "5", "6"),
        (r"$x=\boxed{1}$ or $x=\boxed{2}$", "1, 2", "2"),
        ("The argument is invalid.", "invalid", "valid"),
        ("Yes, it is plausible. No rule forbids it.", "yes", "no"),
        ("The answer is No, because that is not true.", "No", "Yes"),
        (r"\boxed{\mathbf{B}}", "B", "A"),
        ("The answer is C) A and B.", "C", "B"),
        ("A good guess is hard. The answer is (B).", "B", "A"),
        ("The correct answer is B. Paris", "(B)", "C"),
        (r"\boxed{\text{(D)}}", "D", "A"),
        ("C. Because it is the largest.", "C", "B"),
        ("Yes, since 7 is prime.", "True", "no"),
        ("Answer: The Eiffel Tower.", "eiffel tower", "Tower"),
        (r"\boxed{\text{east}}", "East", "seat"),
    ],
)
def test_a_reply_is_right_for_its_answer_alone(checker, reply, right, wrong):
    assert [grade(checker, reply, reference).is_correct for reference in (right, wrong)] == [True, False]


def test_the_reference_does_not_choose_among_a_replys_numbers(checker):
    assert [grade(checker, "It is 3, 4 or 5.", reference).is_correct for reference in "34"] == [False, False]
    assert grade(checker, "The answer is A or B.", "A").is_correct is False


def test_a_letter_outranks_an_option_that_is_only_mentioned(checker):
    for reply in ("B. London\n\nParis is in France.", "The correct choice is (B). Rome is not.", "It must be London."):
        assert grade(checker, reply, "B", options=["Paris", "London", "Rome"]).is_correct
    assert grade(checker, "The answer is (K) triangle", "(K)", "Which?\n(J) kite\n(K) triangle").is_correct


def test_grading_has_a_time_limit_and_goes_on(checker):
    found = grade(checker, r"\boxed{9^{9^{9^{9}}}}", "1")
    assert (found.is_correct, found.grading) == (None, "timed out")
    assert grade(checker, r"\boxed{2/4}", "0.5").is_correct


def test_an_answer_is_never_run(checker, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for text in (code, rf"\text{{{code}}}", rf"\begin{{pmatrix}}{code}\end{{pmatrix}}", f"1+{code}"):
        assert checker.equal("1", text) is False
    assert not list(tmp_path.iterdir())


def test_the_grader_agrees_with_gsm8ks_own_verdicts(checker, public_data):
    path = public_data / "cots/gsm8k_model_solutions.jsonl"
    pairs = [
        (grade(checker, chain["solution"], problem.reference, problem.asked.words).is_correct, chain["is_correct"])
        for problem, row in zip(read_problems(path, Fields())[0], read_jsonl(path), strict=True)
        for chain in row.values()
        if isinstance(chain, dict)
    ]
    assert len(pairs) == 1200 and all(ours is theirs for ours, theirs in pairs)


def read(tmp_path, rows, answer_field=None):
    return read_problems(write_jsonl(tmp_path / "problems.jsonl", rows), Fields(), answer_field)[0]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which?", "choices": ["red", "blue"], "answer": "B"},
        {"question": "Which?", "choices": ["red", "blue"], "answer": 2},
        {"question": "Which?", "options": ["A. red", "B. blue"], "answer": "blue"},
        {"question": "Which?", "options": {"A": "red", "B": "blue"}, "gold": "(b)"},
        {"question": "Which?", "choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answerKey": "B"},
        {"question": {"stem": "Which?", "choices": [{"text": "red"}, {"text": "blue"}]}, "answerKey": "B"},
        {"messages": [{"role": "user", "content": "Which?"}], "option1": "red", "option2": "blue", "answer": "2"},
        {"Question": "Which?", "A": "red", "B": "blue", "Answer": "B"},
        {"prompt": "Which?", "choices": ["red", "blue"], "target": "B", "answer": "A"},
    ],
)
def test_options_are_shown_and_the_answer_is_a_letter(tmp_path, row):
    (problem,) = read(tmp_path, [row])
    assert problem.asked.messages == [{"role": "user", "content": "Which?\n\nA. red\nB. blue"}]
    assert problem.reference == "B"


def test_a_passage_comes_before_its_question(tmp_path):
    found = read(tmp_path, [{"Body": f"Al has {n}.", "Question": "How many?", "Answer": 1} for n in (1, 2)])
    assert [each.asked.words for each in found] == ["Al has 1.\n\nHow many?", "Al has 2.\n\nHow many?"]


def test_a_spreadsheet_gives_the_same_problems(tmp_path):
    rows = [{"id": 7, "question": "Half of 0?", "answer": 0}, {"id": 8, "question": "2 × 9?", "answer": 18.0}]
    with (tmp_path / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["ID", "Question", "Answer"], [7, "Half of 0?", 0], [8, "2 × 9?", 18]]
        )
    found = [
        [(p.name, p.key, p.reference) for p in each]
        for each in (read(tmp_path, rows), read_problems(tmp_path / "sheet.csv", Fields())[0])
    ]
    assert found[0] == found[1] and [each[2] for each in found[0]] == ["0", "18"]


def references_of(tmp_path, cells):
    with (tmp_path / "sheet.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["question", "answer"], *((f"Q{n}?", c) for n, c in enumerate(cells))]
        )
    return [each.reference for each in read_problems(tmp_path / "sheet.csv", Fields())[0]]


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["2,5", "1.234,5", "70.000", "1,234", "Paris, Rome"], ["2.5", "1234.5", "70000", "1.234", "Paris, Rome"]),
        (["18,00", "-2,50 €"], ["18.00", "-2.50 €"]),
        (["0,125", "3"], ["0.125", "3"]),
        (["1.234.567", "1.234"], ["1234567", "1234"]),
        (["1,8E+01", "2,5"], ["1.8E+01", "2.5"]),
        (["1,234", "2,000", "18"], None),
        (["3.142", "0.5"], None),
        (["2,5", "1,0", "(1,2)", r"\sqrt2"], None),
        (['="18"', "#N/A", "#DIV/0!", "NA", "Na"], ["18", None, None, None, "Na"]),
    ],
)
def test_a_column_of_references_is_read_in_its_own_notation(tmp_path, cells, wanted):
    assert references_of(tmp_path, cells) == (wanted or cells)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["18", "2,5"], "2.5, or as 2, 5"),
        (["18", "1,0"], "1.0, or as 1, 0"),
        (["2.5", "2,05"], "2.05, or as"),
        (["18", "70.000"], "70000 or as 70.0000"),
        (["18", "(3)"], "-3 or as 3"),
    ],
)
def test_a_reference_that_could_be_two_values_is_refused(tmp_path, cells, message):
    with pytest.raises(InputError, match=f"line 3: .* two ways. Write it as {message}"):
        references_of(tmp_path, cells)


def test_a_stored_reply_is_not_shown_to_the_model_or_taken_for_the_truth(tmp_path):
    turns = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "5"}]
    (problem,) = read(tmp_path, [{"messages": turns, "answer": "5", "is_correct": False}] * 2)
    assert (problem.asked.messages, problem.reference) == (turns[:1], None)


@pytest.mark.parametrize(
    ("rows", "field", "message"),
    [
        (
            [{"question": "?", "answer": 1}, {"question": "?", "answer": 2}],
            None,
            "line 2: the problem is also number 0",
        ),
        ([{"question": "?", "choices": [1, 2, 3], "answer": 1}], None, "could be the options' texts or places from 0"),
        ([{"question": "?", "answer": 1}], "anser", "Did you mean 'answer'"),
        ([{"words": "?"}], None, "--prompt-field; the file has 'words'"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, rows, field, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, rows, field)
