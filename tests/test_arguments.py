from pathlib import Path

import pytest

from analysis_lib.core.errors import InputError
from analysis_lib.runner.arguments import parse_arguments
from analysis_lib.runner.notebook_parameters import Pipeline, parse_parameters

CELL = """
name: str = "x"
shard_size: int = 50
rate: float = 0.1
limit: int | None = None
revision: str | None = "main"
resume: bool = True
sizes: list[int] = [9]
training: dict = {"epochs": 1, "optimiser": {"beta": 0.9}}
"""
PIPELINE = Pipeline("example", Path("example.ipynb"), "", parse_parameters(CELL))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--name 007 --shard_size 007", {"name": "007", "shard_size": 7}),
        ("--name=--odd=yes --rate -1e-3", {"name": "--odd=yes", "rate": -0.001}),
        ("-p name None -p shard-size 3 --limit none", {"name": "None", "shard_size": 3, "limit": None}),
        ("--resume --limit 2", {"resume": True, "limit": 2}),
        ("--resume False", {"resume": False}),
        ("--no-resume", {"resume": False}),
        ("--sizes 2 --sizes 2", {"sizes": [2, 2]}),
        ("--training.optimiser.eps 1e-8", {"training": {"epochs": 1, "optimiser": {"beta": 0.9, "eps": 1e-8}}}),
        ("--training.my-Key v", {"training": {"epochs": 1, "optimiser": {"beta": 0.9}, "my-Key": "v"}}),
    ],
)
def test_values_take_the_declared_type(flags, expected):
    assert repr(parse_arguments(PIPELINE, flags.split())) == repr(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shardsize 3", "Did you mean 'shard_size'"),
        ("-p nmae x", "Did you mean 'name'"),
        ("--shard-size 2.5", "shard_size must be a whole number"),
        ("--shard-size none", "shard_size must be a whole number"),
        ("--rate nan", "rate must be a number"),
        ("--resume=maybe", "true or false"),
        ("--resume maybe", "'maybe' is not a flag"),
        ("--name --resume", "--name needs a value"),
        ("-p name", "needs a value"),
        ("--name a --name b", "given 2 times"),
        ("--name.first a", "dots go between"),
        ("--training 3", "--training.KEY VALUE"),
        ("--no-name", "no parameter 'no_name'"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(PIPELINE, flags.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_typed_alike_and_flags_win(tmp_path, encoding):
    text = "name: 1.10\r\nshard-size: 4\r\nrevision:\r\nresume: no\r\nsizes: [1, 2]\r\ntraining: {a: '3', b: 3}\r\n"
    (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
    values = parse_arguments(PIPELINE, ["--shard-size", "5", "-f", str(tmp_path / "p.yaml")])
    training = {"epochs": 1, "optimiser": {"beta": 0.9}, "a": "3", "b": 3}
    expected = {"name": "1.10", "shard_size": 5, "revision": None, "resume": False, "sizes": [1, 2]}
    assert repr(values) == repr(expected | {"training": training})


BOMB = "training:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nnmae: b\n", "line 2: .*Did you mean 'name'"),
        ("name: a\nname: b\n", "line 2 is repeated"),
        ("shard-size: 1\nshard_size: 2\n", "line 2: .*twice"),
        ("name: [a]\n", "line 1: name must be text"),
        ("name: a\n\tlimit: 1\n", "line 2"),
        ("- name\n", "not a mapping"),
        ("name: " + "[" * 5000, "nests too deeply"),
        ("training: &a {b: *a}\n", "alias holds itself"),
        (BOMB, "aliases expand"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=f"p.yaml.*{message}"):
        parse_arguments(PIPELINE, ["-f", str(tmp_path / "p.yaml")])
