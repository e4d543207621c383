"""Each of our parsers, given a damaged file, either reads it or raises `InputError`. FUZZ_ROUNDS makes it go on."""

import os
import random
import re
import shutil
import traceback

import pytest
from helpers import ROOT

from analysis_lib.chains.records import read_records
from analysis_lib.core.configs import validated
from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.system.memory import parse_size
from analysis_lib.corpus.checking import verify_store
from analysis_lib.folds.build import build
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.preview import preview_records
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.arguments import parse_arguments
from analysis_lib.runner.grids import combinations, parse_sweep_arguments
from analysis_lib.runner.notebook_parameters import find_pipeline
from analysis_lib.runner.verifying import verify_run
from analysis_lib.training.gpt_config import GptConfig, model_sizes, read_config
from analysis_lib.training.history import read_metrics
from analysis_lib.yamlbert.documents import read_manifests

FIXTURES, ROUNDS = ROOT / "tests/fixtures", int(os.environ.get("FUZZ_ROUNDS", "40"))
VALUE = re.compile(rb'"(?:[^"\\\n]|\\.)*"|-?\d[\d.e-]*|[A-Za-z_]+|\[[^\[\]]*\]|\{[^{}]*\}')
ODD = rb"""null true 0 -1 1.5 1e999 99999999999999999999999 nan NaN "" "x" "\u0000" "\ud800" "../x" [] {} [[]] [null]
["x"] [-1] {"a":1} {a=1} *a &a !!set << 2026-01-01 ? ~ ' " , ; # - : $HOME **""".split()


def damaged(data, draw):
    if len(data) > 8 and data[8:9] == b"{" and (size := int.from_bytes(data[:8], "little")) < len(data):
        header = damaged(data[8 : 8 + size], draw)  # a safetensors file, whose header says how long it is
        return len(header).to_bytes(8, "little") + header + data[8 + size :]
    at, lines = draw.randrange(len(data)), data.splitlines(keepends=True)
    line, value = draw.randrange(len(lines)), VALUE.search(data, at) or VALUE.search(data)
    if draw.random() < 0.75:
        value = draw.choice([value, draw.choice(list(VALUE.finditer(data)))])
        return data[: value.start()] + draw.choice(ODD) + data[value.end() :]
    return draw.choice(
        [
            data[:at],
            data[:at] + draw.randbytes(1) + data[at + 1 :],
            b"".join(lines[:line] + lines[line + 1 :]),
            b"".join(lines[: line + 1] + lines[line:]),
        ]
    )


def build_beside(path):
    try:
        build(path.with_name("recipe.toml"), path.with_name("built"), workers=1)
    finally:
        shutil.rmtree(path.with_name("built"), ignore_errors=True)


def load_beside(path):
    load_model_and_tokenizer(path.parent, device="cpu", backend="reference")


def preview_of(path):
    preview_records(records=path, inline_labels=["restate"] if "inline" in path.name else None)


CAPTURE, QUESTIONS = FIXTURES / "routing_capture_v1", sample_path("questions")
PUBLISHED = [path for path in sorted((FIXTURES / "published").iterdir()) if "disagrees" not in path.name]
READERS = {
    "records": (CAPTURE, "records.jsonl", lambda path: list(read_records(path))),
    **{path.name: (path.parent, path.name, preview_of) for path in PUBLISHED},
    "labels": (sample_path("capture"), "../chains.jsonl", lambda p: label_routing(sample_path("capture"), p)),
    "shard": (CAPTURE, "shards/shard_0000.safetensors", lambda path: dict(RoutingStore(path.parents[1]))),
    "manifest": (CAPTURE, "manifest.json", lambda path: verify_run(path.parent)),
    "token store": (FIXTURES / "corpus_v1/tokenize/tokens", "manifest.json", lambda path: verify_store(path.parent)),
    "metrics": (FIXTURES / "training_v1/tiny_moe", "metrics.jsonl", lambda path: read_metrics(path.parent)),
    "config": (QUESTIONS, "../tiny_gpt.toml", lambda path: model_sizes(validated(GptConfig, read_config(path)), 300)),
    "recipe": (QUESTIONS, "recipe.toml", build_beside),
    "table": (QUESTIONS, "tickets.csv", build_beside),
    "suite": (QUESTIONS, "orders.jsonl", build_beside),
    "yaml": (QUESTIONS, "../faulty.yaml", read_manifests),
    "grid": (sample_path("sweeps"), "crops.yaml", lambda path: combinations(find_pipeline("train_gpt"), path)),
    "pipeline": (ROOT / "nbs/pipelines", "tokenize.ipynb", lambda path: find_pipeline(str(path))),
    "weights": (FIXTURES / "rwkv7_v1/model", "model.safetensors", load_beside),
    "model config": (FIXTURES / "rwkv7_v1/model", "config.json", load_beside),
}


def faults_of(read, inputs):
    """The other errors than `InputError` that `read` raises, one for each place; and whether it refused anything."""
    faults, refused = {}, False
    for given in inputs:
        try:
            read(given)
        except InputError:
            refused = True
        except Exception as error:
            place = [each for each in traceback.extract_tb(error.__traceback__) if "analysis_lib" in each.filename][-1]
            faults[f"{place.filename}:{place.lineno}"] = f"{error!r:.200}"
    return faults, refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused(tmp_path, name):
    folder, file, read = READERS[name]
    shutil.copytree(folder, tmp_path / "copy")
    path, draw, data = tmp_path / "copy" / file, random.Random(name), (folder / file).read_bytes()

    def read_as(contents):
        path.write_bytes(contents)
        read(path)

    read_as(data)
    rounds = ROUNDS // 5 if read is build_beside else ROUNDS
    faults, refused = faults_of(read_as, (damaged(data, draw) for _ in range(rounds)))
    assert faults == {} and (refused or name in ("yaml", "metrics"))  # those two list or pass over what they cannot use


def test_any_flags_are_read_or_refused():
    draw, pipeline = random.Random(0), find_pipeline("study")
    words = ["-p", "-f", "--", "-", "=", "--model.", "--model..a", "--model.a", "--model.a.b", "--no-resume", "model"]
    words += [*(each.flag for each in pipeline.parameters.values()), *(odd.decode() for odd in ODD), "9" * 5000, "²"]
    lines = [draw.choices(words, k=draw.randint(1, 4)) for _ in range(ROUNDS * 50)]
    assert faults_of(lambda line: parse_arguments(pipeline, line), lines) == ({}, True)
    assert faults_of(lambda line: parse_sweep_arguments(pipeline, ["-f", "grid", *line]), lines) == ({}, True)
    sizes = [word + unit for word in words for unit in ("", "GB", " MiB")]
    assert faults_of(lambda size: parse_size("max_memory", size), sizes) == ({}, True)
