"""A plain in-memory build of folds from rows in JSON Lines, with none of the library's code.

It is the tests' reference and the benchmark's baseline. It counts no tokens and looks for no near duplicates.
"""

import hashlib
import json
import math
import re
import sys
import tomllib
import unicodedata
from collections import Counter, defaultdict
from functools import cache

FOLDS = ["test", "development", "temperature", "train"]
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\U00020000-\U000323af"
GAPS = '"`,;?‘’‚‛“”„‟«»‹›ʼ「」『』。、・¡¿।॥؟،؛۔։።—―'


@cache
def _patterns():
    def characters(*categories):
        codes = [code for code in range(sys.maxunicode) if unicodedata.category(chr(code)).startswith(categories)]
        runs = []
        for code in codes:
            runs.append([code, code]) if not runs or runs[-1][1] != code - 1 else runs[-1].__setitem__(1, code)
        return "".join(f"{chr(first)}-{chr(last)}" for first, last in runs if first != 0xE0020)

    return (
        re.compile(f"[{characters('Cf')}\ufe00-\ufe0f\U000e0100-\U000e01ef\u034f]"),
        re.compile(f"([^\\w {characters('M')}]|[{UNSPACED}])"),
    )


def _number(found):
    return (
        found[0].replace(",", "")
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3}", found[0])
        else found[0]
    )


def normal_text(text):
    plain = text
    if not text.isascii():
        plain = re.sub("([⁰¹²³⁴-⁻]+)", r"^\1", _patterns()[0].sub("", text).replace("´", "'"))
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", plain).casefold())
    if not folded.isascii():
        folded = re.sub("[‘’ʼ]", "'", unicodedata.normalize("NFD", folded))
        folded = unicodedata.normalize("NFC", re.sub("(?<=[a-z])[\u0300-\u036f]+", "", folded))
    plain = re.sub(r"(?<=[^\W\d]) – (?=[^\W\d])", " ", folded) if "–" in folded else folded
    plain = re.sub(r"[0-9.][0-9]*(?:,[0-9]+)+", _number, plain) if re.search(r",\d", plain) else plain
    plain = re.sub(r"'(?:(?<=[a-zक-ॿ]')(?=[a-zक-ॿ])|(?<=[0-9]')(?=s\b))", "", plain) if "'" in plain else plain
    plain = re.sub(f"[{GAPS}\\s]", " ", re.sub("[‐‑‒–−]", "-", plain))
    plain = re.sub(r"(?<=[a-z]{2})--?(?=[a-z]{2})", " ", plain)
    plain = re.sub(r"(?<![a-z'])'|'(?!'*\()", " ", plain)
    plain = re.sub(r"(?<=[a-z0-9_!])!(?!=)|!(?![=a-z_(])", " ", plain)
    plain = re.sub(r"(?<![0-9\[]):(?!\])|(?<=[0-9]):(?![0-9\]])", " ", plain)
    plain = re.sub(r"\.(?![0-9])|(?<=[a-z.])\.", " ", plain)
    plain = re.sub(r"([^\w ])" if plain.isascii() else _patterns()[1], r" \1 ", plain)
    plain = re.sub(
        r" (?=(?:[stdm]|re|ve|ll|nt)\b)(?:(?<=[a-z]{2} )(?![tm])|(?<=[a-z]n )(?=t)|(?<=\bi )(?=[mdvl]))",
        "",
        " ".join(plain.split()),
    )
    return plain or "".join(folded.split())


def normal_value(value):
    if isinstance(value, dict):
        return {normal_text(key): normal_value(each) for key, each in value.items()}
    if isinstance(value, list):
        return [normal_value(each) for each in value]
    return normal_text(value) if isinstance(value, str) else value


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def options(question):
    criteria = question.get("criteria")
    return {"noul": [False, True], "choice": list(criteria or ()), "score": list(range(len(criteria or ())))}[
        question["type"]
    ]


def is_valid(row):
    question, label, target = row["question"], row["label"], row.get("target", row["label"])
    if question["type"] not in ("noul", "choice", "score") or not question["instructions"]:
        return False
    allowed = options(question)
    if len(allowed) < 2 or type(label) is not type(allowed[0]) or label not in allowed:
        return False
    if isinstance(target, list):
        return len(target) == len(allowed) and min(target) >= 0 and abs(sum(target) - 1) < 1e-6
    return 0 <= target <= 1 if isinstance(target, float) else type(target) is type(label) and target in allowed


def by_option(row):
    target, allowed = row["target"], options(row["question"])
    if isinstance(target, float):
        target = [1 - target, target]
    return (
        dict(zip(allowed, target, strict=True))
        if isinstance(target, list)
        else {each: float(each == target) for each in allowed}
    )


def merge(copies):
    first, targets = copies[0], [by_option(copy) for copy in copies]
    if any(
        target != targets[0] or copy["label"] != first["label"] for copy, target in zip(copies, targets, strict=True)
    ):
        mean = {each: math.fsum(target[each] for target in targets) / len(copies) for each in targets[0]}
        first["label"] = max(mean, key=mean.get)
        first["target"] = mean[True] if first["question"]["type"] == "noul" else list(mean.values())
        first["source"]["merged_ids"] = [copy["id"] for copy in copies]


def within_caps(rows, part, seed):
    families, used, taken = defaultdict(list), Counter(), []
    for row in rows:
        families[row["_family"]].append(row)
    for family in sorted(
        families, key=lambda family: hashlib.sha256("\0".join([str(seed), *family]).encode()).digest()
    ):
        needs = Counter()
        for row in families[family]:
            own = [
                ("prefix", each, cap)
                for each, cap in part.get("source_caps", {}).items()
                if row["suite"].startswith(each)
            ]
            needs.update(own or [("suite", row["suite"], part.get("per_source_cap", math.inf))])
            needs["all", "", part.get("cap", math.inf)] += 1
        if all(used[cap] + count <= cap[2] for cap, count in needs.items()):
            used.update(needs)
            taken += families[family]
    return taken


def load(part, home):
    rows = []
    for path in sorted({path for pattern in part["paths"] for path in home.glob(pattern)}):
        with path.open(encoding="utf-8") as file:
            rows += [json.loads(line) for line in file]
    rows = [row for row in rows if not any(re.search(each, row["suite"]) for each in part.get("exclude_sources", []))]
    for row in rows:
        row["_state"], row["_family"] = digest(normal_value(row["state"])), (row["source"]["dataset"], row["family"])
        row["source"]["panel"] = part["panel"]
    return rows


def reference_build(recipe_path, output):
    """Write FOLD.jsonl and dropped.jsonl in `output`, and give the hashes of those files."""
    recipe, states, families, kept, dropped = tomllib.loads(recipe_path.read_text()), set(), set(), set(), []
    output.mkdir()

    def without(rows, part, stage, is_dropped):
        left = []
        for row in rows:
            dropped.append({"id": row["id"], "part": part, "stage": stage}) if is_dropped(row) else left.append(row)
        return left

    for fold in FOLDS:
        parts = [(part, load(part, recipe_path.parent)) for part in recipe["part"] if part["fold"] == fold]
        loaded, selected = [row for _, rows in parts for row in rows], []
        tainted = families | {row["_family"] for row in loaded if row["_state"] in states}
        for part, rows in parts:
            name = f"{fold}/{part['panel']}"
            rows = without(rows, name, "invalid", lambda row: not is_valid(row))
            rows = without(rows, name, "contaminated", lambda row, tainted=tainted: row["_family"] in tainted)
            for row in rows:
                row.setdefault("target", row["label"])
            if fold == "train":
                groups = defaultdict(list)
                for row in sorted(rows, key=lambda row: row["id"]):
                    row["_question"] = row["_state"], digest(normal_value(row["question"]))
                    groups[row["_question"]].append(row)
                for copies in groups.values():
                    merge(copies) if len(copies) > 1 else None
                rows = without(
                    rows,
                    name,
                    "duplicates",
                    lambda row, groups=groups: row["_question"] in kept or groups[row["_question"]][0] is not row,
                )
            taken = {id(row) for row in within_caps(rows, part, recipe.get("seed", 20260920))}
            selected += (rows := without(rows, name, "over_cap", lambda row, taken=taken: id(row) not in taken))
            kept.update(row.get("_question") for row in rows)
        states |= {row["_state"] for row in loaded}
        families |= {row["_family"] for row in loaded}
        with (output / f"{fold}.jsonl").open("w", encoding="utf-8") as file:
            for row in selected:
                file.write(json.dumps({key: row[key] for key in row if key[0] != "_"}, ensure_ascii=False) + "\n")
    (output / "dropped.jsonl").write_text("".join(json.dumps(each) + "\n" for each in dropped))
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in output.iterdir()}
