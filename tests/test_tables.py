import csv
import gzip
import io
import json
import warnings
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis_lib.core.errors import InputError
from analysis_lib.core.readers import json_rows
from analysis_lib.core.readers.text import decode_text
from analysis_lib.core.tables import read_rows, write_csv

TABLE = [{"idx": "007", "cot": 'Café, "so";\nthen 1,5'}, {"idx": "NA", "cot": "Über\tall — $5"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE)


def as_csv(rows=TABLE, header=("idx", "cot"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet():
    data = io.BytesIO()
    pl.DataFrame(TABLE).write_parquet(data)
    return data.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, data):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [row.values for row in read_rows(folder / name, ["idx", "cot"])]

    return read


SAVED = {
    "plain.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "blank-rows.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-le"),
    "array.jsonl": json.dumps(TABLE, indent=2),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in TABLE),
    "no-suffix": JSONL,
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "zipped-but-not-named.csv": gzip.compress(as_csv().encode()),
    "plain.csv": as_csv(),
    "crlf.csv": as_csv().replace("\n", "\r\n"),
    "cr.csv": as_csv().replace("\n", "\r"),
    "semicolons.csv": as_csv(delimiter=";"),
    "header.csv": as_csv(header=(" IDX", "CoT ")),
    "empty-rows.csv": as_csv() + ",\n\n , \n",
    "empty-column.csv": as_csv(lineterminator=",\n"),
    "excel.txt": as_csv(delimiter="\t").encode("utf-16"),
    "plain.tsv": as_csv(delimiter="\t"),
    "table[1].parquet": as_parquet(),
    "table.parquet.gz": gzip.compress(as_parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, name):
    with warnings.catch_warnings(action="error"):
        assert read(name, SAVED[name]) == TABLE


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (as_csv().encode("cp1252"), "line 2: not UTF-8.*Windows-1252"),
        ("Chains, batch 2, final\n\n" + as_csv(), "header is on line 3"),
        ("sep=;\n" + as_csv(delimiter=";"), "header is on line 2"),
        ("Export;\n;\n" + as_csv(delimiter=";"), "header is on line 3"),
    ],
)
def test_what_is_inferred_is_said(read, data, warning):
    with pytest.warns(UserWarning, match=warning):
        assert read("table.csv", data) == TABLE


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", JSONL + '{"idx": 3, "cot": "cut', "line 3: .*not valid JSON"),
        ("a.jsonl", '{"idx": 1\n{"idx": 2}\n', "line 1: .*not valid JSON"),
        ("a.jsonl", "{'idx': 1}\n", "line 1: .*not valid JSON"),
        ("a.jsonl", JSONL + "17\n", "line 3: expected a JSON object"),
        ("a.jsonl", '{"cot": "a", "cot": "b"}', "'cot' appears twice"),
        ("a.jsonl", '{"Cot": "a", "COT": "b"}', "line 1: both 'Cot' and 'COT'"),
        ("a.jsonl", '{"a": ' + "[" * 150 + "]" * 150 + "}", "deeper than 100"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "deeper than 100"),
        ("a.json", json.dumps(TABLE)[:-1], "cut short"),
        ("a.jsonl", JSONL.encode() + b'{"cot": "caf\xe9"}', "line 3: the encoding is not UTF-8, or is mixed"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "damaged UTF-16"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged gzip"),
        ("a.csv", "idx,cot\n1,привет мир\n".encode("cp1251"), "not UTF-8"),
        ("a.csv", 'idx,cot\n1,"open\n2,b\n', "line 2: a quote is unclosed"),
        ("a.csv", "idx,cot\n1,a\n2\n", "line 3: the row has 1 cell"),
        ("a.csv", "cot\nadd, then check\n", "line 2: the row has 2 cells"),
        ("a.csv", "idx,cot,cot\n1,a,b\n", "two columns are named 'cot'"),
        ("a.csv", "idx,cot\n1,a\nidx,cot\n2,b\n", "line 3: the header appears again"),
        ("a.csv", b"PK\x03\x04rest", "Excel"),
        ("a.parquet", as_parquet()[:-20], "damaged Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(read, name, data, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, data)


def test_a_record_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 100_000)
    assert read("long.jsonl", json.dumps({"cot": "x" * 99_000})) == [{"cot": "x" * 99_000}]
    with pytest.raises(InputError, match="over 100,000 characters"):
        read("long.jsonl", json.dumps({"cot": "x" * 900_000}))


@pytest.mark.parametrize("indent", [None, 1])
def test_records_that_straddle_the_buffer(read, indent):
    rows = [{"idx": n, "cot": "é\\" * (n * 37 % 501), "ok": n % 2 == 0, "score": -n / 7} for n in range(3000)]
    assert read("many.json", json.dumps(rows, indent=indent)) == rows


values = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3))
cells = st.text(alphabet='ab ,;\t"\n\u2028é鶴', min_size=1).filter(str.strip)


@given(rows=st.lists(st.fixed_dictionaries({"idx": values, "cot": values}), max_size=5))
def test_json_values_come_back_as_they_were(read, rows):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    assert json.dumps(read("any.jsonl", text)) == json.dumps(rows)


@given(texts=st.lists(cells, max_size=5), delimiter=st.sampled_from(",;"))
def test_csv_cells_come_back_as_they_were(read, texts, delimiter):
    rows = [{"idx": str(number), "cot": text} for number, text in enumerate(texts)]
    assert read("any.csv", as_csv(rows, delimiter=delimiter)) == rows


@pytest.mark.filterwarnings("ignore")
@given(name=st.sampled_from(sorted(SAVED)), at=st.integers(0, 200), junk=st.binary(max_size=4), cut=st.integers(0, 9))
def test_a_damaged_file_gives_rows_or_an_input_error(read, name, at, junk, cut):
    data = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    with suppress(InputError):
        assert all(isinstance(row, dict) for row in read(name, data[:at] + junk + data[at + cut :]))


def test_written_text_is_no_formula_and_can_be_recovered(tmp_path):
    tokens = ["=1+1", "+", "-x", "@a", "\t=b", "'s", "plain"]
    write_csv(pl.DataFrame({"token": tokens}), tmp_path / "out.csv")
    written = [row["token"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    assert not any(cell.lstrip()[0] in "=+-@" for cell in written)
    assert [cell.removeprefix("'") for cell in written] == tokens


def test_spaces_after_delimiters_are_layout_only_if_the_header_has_them(tmp_path):
    path = tmp_path / "typed.csv"
    path.write_text('idx, cot\n1, Wait\n2, " So, four"\n')
    with pytest.warns(UserWarning, match="spaces after ','"):
        assert [row.values["cot"] for row in read_rows(path, ["cot"])] == ["Wait", " So, four"]
    path.write_text("idx,cot\n1, Wait\n")
    assert [row.values["cot"] for row in read_rows(path, ["cot"])] == [" Wait"]


@pytest.mark.parametrize("text", ["There is a €1 extra fee in my statement", "```sh", "½×¾ 😀", "ĠĠĊĊĠthe"])
def test_text_that_looks_odd_is_not_taken_for_another_encoding(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode_text(f"{text}\n".encode(encoding), "a.txt") == f"{text}\n"
    for spaces in ("", " "):
        with pytest.raises(InputError, match="zero bytes"):
            decode_text(f"{text}\0 and so on{spaces}\n".encode(), "a.txt")


def test_a_byte_order_mark_settles_the_encoding_wherever_a_sample_ends():
    text = "a" * (2**19 - 2) + "😀\x1b[0m"  # the first mebibyte ends inside the emoji
    assert decode_text(text.encode("utf-16"), "a.txt") == text
