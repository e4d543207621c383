"""Rows and recipes for the tests of folds."""

import json

from helpers import read_jsonl, write_jsonl

from analysis_lib.folds.build import build

YES_NO = {"type": "noul", "instructions": "Is it so?", "criteria": None}


def row(name, state=None, family=None, label=True, **more):
    own = {"id": name, "suite": "s", "family": family or name, "state": f"state of {name}" if state is None else state}
    return own | {"question": YES_NO, "label": label, "source": {"dataset": "d"}} | more


def choice(keys):
    return {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(keys)}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def write_recipe(folder, parts, **settings):
    """`parts` maps "fold/panel" to rows, to keys, or to both as a pair."""
    folder.mkdir(exist_ok=True)
    lines = [f"{key} = {toml(value)}" for key, value in ({"name": "mine"} | settings).items()]
    for name, given in parts.items():
        rows, keys = given if isinstance(given, tuple) else (given, {}) if isinstance(given, list) else (None, given)
        fold, panel = name.split("/")
        if rows is not None:
            keys = {"paths": [write_jsonl(folder / f"{fold}-{panel}.jsonl", rows).name]} | keys
        lines += [
            "[[part]]",
            *(f"{key} = {toml(value)}" for key, value in ({"fold": fold, "panel": panel} | keys).items()),
        ]
    (folder / "recipe.toml").write_text("\n".join(lines))
    return folder / "recipe.toml"


class Built:
    def __init__(self, folder, parts, base_model=None, workers=1, limit=None, **settings):
        self.recipe, self.out = write_recipe(folder, parts, **settings), folder / "out"
        self.manifest = build(self.recipe, self.out, base_model, workers, limit)
        self.parts = self.manifest["parts"]
        self.dropped = {each["id"]: (each["reason"], each["matched"]) for each in self.read("dropped")}

    def read(self, name):
        return read_jsonl(self.out / f"{name}.jsonl")

    def ids(self, name="train"):
        return sorted(each["id"] for each in self.read(name))
