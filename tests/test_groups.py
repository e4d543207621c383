"""Records that are not independent become one group, with no flag."""

import json

import pytest
from helpers import write_jsonl

from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.store import RoutingStore


def chat(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


PROMPTS = {
    "text": lambda problem, rollout: {"prompt": f"Add {problem}." + " " * rollout},
    "ids": lambda problem, rollout: {"prompt_token_ids": [1, 40 + problem]},
    "padded ids": lambda problem, rollout: {"prompt_token_ids": [0] * rollout + [1, 40 + problem]},
    "messages": lambda problem, rollout: {"messages": chat("Be brief.", f"Add {problem}.")},
    "messages as text": lambda problem, rollout: {"prompt": json.dumps(chat("Be brief.", f"Add {problem}."))},
    "other system prompts": lambda problem, rollout: {"messages": chat(f"Style {rollout}.", f"Add {problem}.")},
    "more system prompts than problems": lambda p, r: {"messages": chat(f"Style {(p + 3 * r) % 9}.", f"Add {p}.")},
    "the problem as system prompt": lambda problem, rollout: {"messages": chat(f"Add {problem}.", "Go.")},
}


def rollouts(prompt_of):
    return [
        {"idx": f"{p}.{r}", "cot": f"It is {p} and {r}.", "right": r == 0, "problem": p} | prompt_of(p, r)
        for p in range(7)
        for r in range(3)
    ]


def members(labelled):
    return sorted([record.idx for record in records] for records in labelled.groups.values())


BY_PROBLEM = [[f"{problem}.{rollout}" for rollout in range(3)] for problem in range(7)]


@pytest.mark.parametrize("form", PROMPTS)
def test_the_rollouts_of_a_prompt_are_one_group(model_dir, tmp_path, form):
    rows = rollouts(PROMPTS[form])
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "run")
    labels = write_jsonl(tmp_path / "labels.jsonl", [{"idx": row["idx"], "right": row["right"]} for row in rows[::-1]])
    own, given = (label_routing(tmp_path / "run", records, label_field="right") for records in (None, labels))
    assert members(own) == members(given) == BY_PROBLEM and own.groups.keys() == given.groups.keys()
    assert own.grouped_by == "the same prompt" and not own.notes


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_copies_of_a_chain_are_one_group_whatever_the_field_says(model_dir, tmp_path):
    rows = rollouts(lambda problem, rollout: {})
    rows[3]["cot"] = rows[0]["cot"]
    path = write_jsonl(tmp_path / "in.jsonl", rows)
    capture(model_dir, path, tmp_path / "run", max_tokens=2)  # what is left of every chain is the same
    labelled = label_routing(tmp_path / "run", group_field="problem")
    assert members(labelled) == [BY_PROBLEM[0] + BY_PROBLEM[1], *BY_PROBLEM[2:]]
    assert labelled.grouped_by == "problem or the same chain"
    RoutingStore(tmp_path / "run").export_pt(tmp_path / "pt")
    assert len(label_routing(tmp_path / "pt", path).groups) == 20


def test_a_stock_reply_that_joins_problems_is_named(model_dir, tmp_path):
    rows = rollouts(PROMPTS["text"])
    for row in rows[:12:3]:
        row["cot"] = "I do not know."
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "run")
    with pytest.warns(UserWarning) as caught:
        assert len(label_routing(tmp_path / "run", group_field="problem").groups) == 4
    assert "One chain occurs in 4 groups (0, 1, 2" in str(caught[0].message)


def test_the_report_says_what_was_inferred_and_how_to_set_groups(model_dir, tmp_path, capsys):
    rows = rollouts(lambda problem, rollout: {"prompt": "Solve it."})
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "run")
    with pytest.warns(UserWarning, match="leaves 1 group.*Set group_field"):
        report = analyse_routing(tmp_path / "run", out=tmp_path / "one", label_field="right")
    assert "21 records in 1 group, by the same prompt" in capsys.readouterr().err
    assert (report["groups"], report["grouped_by"]) == (1, "the same prompt")
    assert "too few groups" in report["findings"][0] and "Set group_field" in report["findings"][2]
    report = analyse_routing(tmp_path / "run", out=tmp_path / "seven", label_field="right", group_field="problem")
    assert not any("share a prompt" in sentence for sentence in report["findings"])
    assert report["groups"] == 7 and any("The design is paired" in sentence for sentence in report["findings"])
