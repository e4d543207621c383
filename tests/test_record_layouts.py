"""Other spellings of each shape of record, and the files that records come in."""

import bz2
import csv
import gzip
import hashlib
import json
import lzma
import os
import re
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from helpers import write_jsonl

from analysis_lib.chains.records import read_records
from analysis_lib.core.errors import InputError
from analysis_lib.core.readers.text import zstd

USER = {"role": "user", "content": "Why?"}


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def reading(path, **fields):
    """Each record's id, chain, and what it was asked: raw text as it is, and a user's words after "user: "."""

    def prompt(record):
        words = record.question or next((m["content"] for m in record.messages or [] if m["role"] == "user"), None)
        return f"user: {words}" if words else record.prompt

    return [(record.idx, record.text, prompt(record)) for record in read_records(path, **fields)]


ONE, TWO = [(0, "So.", "user: Why?")], [("0/0", "So.", "user: Why?"), ("0/1", "No.", "user: Why?")]


@pytest.mark.parametrize(
    ("row", "fields", "expected"),
    [
        ({"question": "Why?", "response": "So.", "answer": "4"}, {}, ONE),
        ({"Problem": "Why?", "Solution": "So."}, {}, ONE),
        ({"instruction": "Why?", "output": "So.", "steps": " "}, {}, ONE),
        ({"prompt": "Why?", "completion": "So."}, {}, [(0, "So.", "Why?")]),
        ({"prompt": "Why?", "completion": "So."}, {"prompt_form": "message"}, ONE),
        ({"prompt": [USER], "completion": [said("So.")]}, {}, ONE),
        ({"question": "Why?", "cot": "So.", "solution": "No."}, {}, ONE),
        ({"prompt": "Q:", "question": "Why?", "cot": "So."}, {}, [(0, "So.", "Q:")]),
        ({"conversation": [USER, said("So.")]}, {}, ONE),
        ({"messages": json.dumps([USER, said([{"type": "text", "text": "So."}])])}, {}, ONE),
        ({"conversations": [{"from": "user", "value": "Why?"}, {"from": "assistant", "value": "So."}]}, {}, ONE),
        ({"messages": [USER, said("4", reasoning="So.")]}, {}, [(0, "So.\n\n4", "user: Why?")]),
        ({"messages": [USER], "choices": [{"message": said("So.")}, {"message": said("No.")}]}, {}, TWO),
        ({"id": "c", "choices": [{"text": "So.", "finish_reason": "stop"}]}, {}, [("c", "So.", None)]),
        ({"doc_id": 4, "arguments": [["Why?", {"until": []}]], "resps": [["So."]]}, {}, [(4, "So.", "Why?")]),
        ({"problem": "Why?", "responses": ["So.", "No."]}, {}, TWO),
        ({"problem": "Why?", "generations": [{"text": "So."}, {"text": "No."}]}, {}, TWO),
        ({"question": "Why?", "runs": [{"x": "So."}, {"x": "No."}]}, {"text_field": "runs.*.x"}, TWO),
        ({"m": {"question": "Why?"}, "a.b": "So."}, {"text_field": "a.b", "prompt_field": "m.question"}, ONE),
        ({"m": {"key": "k"}, "cot": "So."}, {"id_field": "m.key"}, [("k", "So.", None)]),
    ],
)
def test_other_spellings(tmp_path, row, fields, expected):
    assert reading(write_jsonl(tmp_path / "in.jsonl", [row]), **fields) == expected


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        ({"solution": "So.", "response": "No."}, {}, "--text-field solution or --text-field response"),
        (
            {"solution": "So.", "generations": ["a", "b"]},
            {},
            r"--text-field solution or --text-field 'generations\.\*'",
        ),
        ({"question": "a", "problem": "b", "cot": "So."}, {}, "--prompt-field question or --prompt-field problem"),
        ({"generations": ["a", "b"], "correctness": [True]}, {}, "line 1: correctness has 1 item for 2 chains"),
        ({"question": "Why?", "a": {"solution": "So."}}, {"text_field": "a.solutoin"}, r"Did you mean 'a\.solution'"),
        ({"cot": "So.", "question": "Why?"}, {"prompt_field": "qestion"}, "Did you mean 'question'"),
        ({"cot": "<a>So."}, {"inline_labels": ["a"]}, "never closed"),
        ({"x": [["a"] * 200] * 200}, {"text_field": "x.*.*"}, "over 10,000 chains in one row"),
        ({"generations": ["a"] * 5000, "note": "x" * 100_000}, {}, "copying the row's other fields"),
    ],
)
def test_what_is_unclear_or_too_large_is_refused(tmp_path, row, fields, message):
    with pytest.raises(InputError, match=message):
        reading(write_jsonl(tmp_path / "in.jsonl", [row]), **fields)


def test_a_list_that_is_parallel_only_by_chance_stays_whole(tmp_path):
    rows = [{"generations": ["a", "b"], "score": [1, 0], "topics": ["x", "y", "z"][:n]} for n in (2, 3, 1)]
    first = next(read_records(write_jsonl(tmp_path / "in.jsonl", rows)))
    assert (first.values["score"], first.values["topics"]) == (1, ["x", "y"])


ROWS = [{"question": f"Is {n} a café?", "solution": f"So,\n“{n}”."} for n in range(11)]
EXPECTED = [(n, row["solution"], f"user: {row['question']}") for n, row in enumerate(ROWS)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def write_arrow(path, rows, writer=pa.ipc.new_stream):
    table = pa.Table.from_pylist(rows)
    with writer(path, table.schema) as file:
        file.write_table(table, max_chunksize=4)
    return path


def write_workbook(path, *sheets):
    with xlsxwriter.Workbook(path) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_compressed_files(tmp_path, suffix, library):
    path = tmp_path / f"in.jsonl.{suffix}"
    path.write_bytes(library.compress(JSONL[:99]) + library.compress(JSONL[99:]))
    assert reading(path) == EXPECTED
    path.write_bytes(library.compress(JSONL)[:-9])
    with pytest.raises(InputError, match=f"damaged {suffix}"):
        reading(path)


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files(tmp_path, writer):
    path = write_arrow(tmp_path / "in.arrow", ROWS, writer)
    assert reading(path) == EXPECTED
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="damaged Arrow"):
        reading(path)


def test_workbooks(tmp_path):
    table = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    assert reading(write_workbook(tmp_path / "in.xlsx", table, [])) == EXPECTED
    [(idx, _, _)] = reading(write_workbook(tmp_path / "ids.xlsx", [["idx", "cot"], [7, "So."]]))
    assert idx == "7"
    with pytest.raises(InputError, match="'Sheet1'.*'Sheet2'"):
        reading(write_workbook(tmp_path / "two.xlsx", table, table))
    with pytest.raises(InputError, match="row 2: a cell is cut at Excel's limit"):
        reading(write_workbook(tmp_path / "cut.xlsx", [["cot"], ["x" * 32_767]]))


def test_a_csv_with_no_header(tmp_path):
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row.values() for row in ROWS)
    fields = {"text_field": "column_2", "prompt_field": "column_1", "prompt_form": "message"}
    assert reading(tmp_path / "in.csv", header=False, **fields) == EXPECTED
    with pytest.raises(InputError, match="--no-header"):
        reading(tmp_path / "in.csv")


def test_shards_are_read_in_the_order_of_their_numbers(tmp_path):
    for number, row in enumerate(ROWS):
        pl.DataFrame([row]).write_parquet(tmp_path / f"train-{number}.parquet")
    (tmp_path / "README.md").write_text("A card.")
    assert reading(tmp_path) == reading(f"{tmp_path}/train-*.parquet") == EXPECTED
    write_jsonl(tmp_path / "train-0.jsonl", ROWS[:1])
    with pytest.raises(InputError, match="one table twice"):
        reading(tmp_path)


def test_a_folder_of_save_to_disk_leaves_out_its_caches(tmp_path):
    folder, names = tmp_path / "train", ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    folder.mkdir()
    for name, rows in zip([*names, "cache-1f.arrow"], [ROWS[:6], ROWS[6:], ROWS], strict=True):
        write_arrow(folder / name, rows)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text("{}")
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert reading(folder) == reading(tmp_path) == EXPECTED


LINES, COMMIT = JSONL.splitlines(keepends=True), "a" * 40
ON_THE_HUB = {"README.md": b"A card.", "data/a-0.jsonl": b"".join(LINES[:6]), "data/a-1.jsonl": b"".join(LINES[6:])}


class MockHub(BaseHTTPRequestHandler):
    """The dataset lab/chains."""

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        if path.startswith("/api/datasets/lab/chains/tree/"):
            files = [{"type": "file", "path": n, "size": len(data), "oid": COMMIT} for n, data in ON_THE_HUB.items()]
            body = json.dumps(files).encode()
        elif path.startswith("/api/datasets/lab/chains"):
            files = [{"rfilename": name} for name in ON_THE_HUB]
            body = json.dumps({"id": "lab/chains", "sha": COMMIT, "siblings": files}).encode()
        else:
            body = ON_THE_HUB.get(path.split("/", 6)[-1]) if path.startswith("/datasets/lab/chains/resolve/") else None
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


COUNTING = """
import sys
from analysis_lib.chains.records import read_records
from analysis_lib.core.errors import InputError
for address in sys.argv[1:]:
    try:
        print(len(list(read_records(address))))
    except InputError as error:
        print("cannot be downloaded" in str(error))
"""


def test_a_dataset_on_the_hub(tmp_path):
    addresses = ["chains/data/a-1.jsonl", "chains", "chains/data", "chains@main/data/*-0.jsonl", "absent"]
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not re.match("HF_|.*_PROXY", name.upper())}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", COUNTING, *(f"hf://datasets/lab/{each}" for each in addresses)]
        counts = subprocess.check_output(command, env=env | {"HF_HUB_DISABLE_TELEMETRY": "1"}, text=True, timeout=120)
        server.shutdown()
    assert counts.split() == ["5", "11", "11", "6", "True"]


@pytest.mark.parametrize("form", ["lines", "array", "keyed", "arrow"])
def test_memory_stays_flat_at_ten_times_the_size(tmp_path, form):
    def peak(count):
        rows = [{"uuid": f"u{n}", "problem": f"{n}?", "generations": ["x" * 20_000, f"{n}"]} for n in range(count)]
        path = tmp_path / f"{count}.json"
        if form == "arrow":
            write_arrow(path, rows)
        elif form == "lines":
            write_jsonl(path, rows)
        else:
            path.write_text(json.dumps(rows if form == "array" else {row["uuid"]: row for row in rows}))
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_records(path)) == 2 * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1200) - peak(120) < 1080 * 2_000  # a tenth of what the extra rows hold
