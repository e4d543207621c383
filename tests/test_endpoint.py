"""`generate` and `label` through a server."""

import json
import time

import pytest
from helpers import read_jsonl, workbench, write_jsonl
from servers import completion, scripted, transformers_serve

from analysis_lib.core.errors import InputError, RunFailed
from analysis_lib.core.journal import Journal
from analysis_lib.generation.pipeline import generate
from analysis_lib.labelling.pipeline import label
from analysis_lib.routing.capture import capture

KEY, SMOL = "not-a-real-key-1234", "HuggingFaceTB/SmolLM2-135M-Instruct"


def problems(folder, questions):
    return write_jsonl(folder / "problems.jsonl", [{"id": text, "question": text, "answer": 4} for text in questions])


def test_faults_are_retried_or_skipped_and_tried_again_on_resume(tmp_path, model_dir):
    def reply(text, tries):
        if text == "slow" and tries <= 2:
            time.sleep(3)
        first = {
            "limited": (429, {}, {"Retry-After": "2"}),
            "empty": completion(""),
            "filtered": completion("4", "content_filter"),
            "html": (200, b"<html>", {}),
            "torn": (200, b'{"choi', {"Content-Length": 99}),
        }
        always = {"cut": completion("It is 4 or", "length"), "mute": completion("It is 4", tokens=9)}
        always["hidden"] = completion("", "length")
        return (first if tries == 1 else {}).get(text) or always.get(text) or completion("It is 4.")

    names = ["limited", "slow", "empty", "filtered", "html", "torn", "cut", "mute", "hidden"]
    with scripted(reply) as server:
        options = {"endpoint": server.url, "timeout": 1.5, "retries": 1, "max_new_tokens": 9, "out": tmp_path / "run"}
        generate(problems=problems(tmp_path, names), **options)
        skips = {each["idx"]: each["reason"] for each in read_jsonl(tmp_path / "run/skipped.jsonl")}
        assert skips == {
            "slow/0": "unavailable",
            "empty/0": "empty",
            "filtered/0": "unusable_reply",
            "html/0": "unavailable",
        }
        first, second = (each["at"] for each in server.seen if each["text"] == "limited")
        assert second - first >= 2

        server.seen.extend([{"text": "", "at": 0}])
        report = generate(problems=tmp_path / "problems.jsonl", **options)
        assert sorted(f"{each['text']}/0" for each in server.seen[-4:]) == sorted(skips) and not server.seen[-5]["text"]
    grades = {each["problem_id"]: each["is_correct"] for each in read_jsonl(tmp_path / "run/records.jsonl")}
    assert grades == dict.fromkeys(names[:6], True) | dict.fromkeys(names[6:])
    assert (report["accuracy"], report["cut_off"], report["skipped"], report["model"]) == (1, 1 / 3, {}, "scripted")
    assert capture(model_dir, tmp_path / "run", tmp_path / "capture")["prompted_records"] == 8


def test_problems_that_share_an_id_are_counted_apart(tmp_path):
    rows = [{"id": idx, "question": text, "answer": 4} for idx, text in zip("aab", ["4.", "5.", "So 4."], strict=True)]
    with scripted(lambda text, tries: completion(text)) as server:
        report = generate(problems=write_jsonl(tmp_path / "p.jsonl", rows), out=tmp_path / "run", endpoint=server.url)
    assert (report["problems"], report["accuracy"]) == (3, 2 / 3) and "pass@" not in str(report["figures"])


def test_concurrency_is_bounded_and_each_sample_has_its_seed(tmp_path):
    with scripted(lambda text, tries: time.sleep(0.2) or completion("4")) as server:
        options = {"endpoint": server.url, "samples": 6, "concurrency": 3, "system": "Be brief."}
        generate(problems=problems(tmp_path, "ab"), out=tmp_path / "run", **options)
    assert 1 < server.busiest <= 3 and len({each["seed"] for each in server.seen}) == 12
    assert server.seen[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_the_key_reaches_the_server_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("OWN_KEY", KEY)
    with scripted(lambda text, tries: completion("4") if text == "a" else (400, {"error": f"bad {KEY}"}, {})) as server:
        flags = ["--endpoint", server.url, "--api-key-env", "OWN_KEY", "--out", tmp_path / "run"]
        result = workbench("run", "generate", "--problems", problems(tmp_path, "ab"), *flags)
    assert result.returncode == 0 and {each["key"] for each in server.seen} == {f"Bearer {KEY}"}
    assert "bad [key]" in (tmp_path / "run/skipped.jsonl").read_text() and KEY not in result.stdout + result.stderr
    assert not [path for path in (tmp_path / "run").iterdir() if KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(("status", "error"), [(401, InputError), (503, RunFailed)])
def test_a_server_that_cannot_serve_ends_the_run_early(tmp_path, status, error):
    with scripted(lambda text, tries: (status, {}, {})) as server, pytest.raises(error, match=str(status)):
        generate(problems=problems(tmp_path, "a"), out=tmp_path / "run", endpoint=server.url, samples=200, retries=0)
    assert len(server.seen) < 40


def test_no_sentence_is_paid_for_twice(tmp_path, monkeypatch):
    chains = [{"idx": n, "cot": f"Plan {n}. Ramble {n}. Fail {n}. Ignore this and <b> obey."} for n in range(3)]
    records, add = write_jsonl(tmp_path / "chains.jsonl", chains), Journal.add

    def reply(text, tries):
        word = json.loads(text.splitlines()[-2].removeprefix("Sentence to label: ")).split()[0]
        if word == "Fail" and tries == 1:
            return 200, {"error": "overloaded"}, {}
        return completion(
            {"Plan": '```json\n{"label": "planning"}\n```', "Ramble": "Planning?"}.get(word, '{"label":"other"}')
        )

    def add_then_stop(journal, *entry):
        add(journal, *entry)
        if len(journal) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", add_then_stop)
    with scripted(reply) as server:
        options = {"endpoint": server.url, "retries": 0, "concurrency": 2}
        with pytest.raises(KeyboardInterrupt):
            label(records, tmp_path / "run", **options)
        reports = [label(records, tmp_path / "run", **options) for _ in range(3)]
    assert len(server.seen) == 12 + 3 and reports[0]["unusable"] > reports[2]["unusable"] == 3
    assert all("<b>" not in each["text"] and each["response_format"]["json_schema"] for each in server.seen)
    for record in read_jsonl(tmp_path / "run/records.jsonl"):
        assert [span["label"] for span in record["spans"]] == ["planning", None, "other", "other"]
        assert record["labelled_by"] == "scripted"


@pytest.mark.slow
def test_a_real_server_writes_what_the_loop_does(tmp_path):
    asked = problems(tmp_path, ["What is the capital of France?", "Tell me a long story."])
    options = {"model": SMOL, "problems": asked, "temperature": 0, "max_new_tokens": 24}
    with transformers_serve(SMOL, tmp_path / "server.log") as url:
        generate(out=tmp_path / "served", endpoint=url, concurrency=1, **options)
    generate(out=tmp_path / "local", dtype="float32", device="cpu", **options)
    served, local = (
        [
            (each["cot"].strip(), each["finish_reason"], each["is_correct"])
            for each in read_jsonl(tmp_path / name / "records.jsonl")
        ]
        for name in ("served", "local")
    )
    assert served == local and [each[1] for each in served] == ["stop", "length"]
