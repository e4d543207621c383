"""From text to a token store."""

import gzip
import hashlib
import io
import json
import shutil
import signal
import subprocess
import unicodedata
from collections import Counter

import polars as pl
import pytest
from helpers import WORKBENCH, snapshot, wait_for, workbench, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from stores import read_store
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from analysis_lib.core import runs
from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.corpus import reading, tokenizing
from analysis_lib.corpus.decoding import store_tokenizer
from analysis_lib.corpus.store import open_store
from analysis_lib.corpus.tokenizing import tokenize_text
from analysis_lib.corpus.windows import SentenceWindowDataset, prepare_indexes
from analysis_lib.runner.verifying import verify_run

LINES = [f"Line {n} has a café, {n * n} “quotes” and </s> in it." for n in range(120)]
TEXT = "\n".join(LINES) + "\n"


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def texts(out):
    """The sentences of each split, decoded."""
    tokenizer = Tokenizer.from_file(str(out / "tokens/tokenizer.json"))
    return {
        split: [tokenizer.decode(ids[1:-1], False) for _, ids in rows]
        for split, rows in read_store(out / "tokens").items()
    }


def everything(out):
    return sorted(sum(texts(out).values(), []))


def test_the_store_is_the_format_and_holds_the_text_exactly(tmp_path):
    japanese = [f"{n}番目の文です。\u2028𠮷🙂" for n in range(80)]
    written(tmp_path / "in/en.txt", TEXT), written(tmp_path / "in/ja/a.txt", "\n".join(japanese))
    report = tokenize_text(tmp_path / "in", tmp_path / "out", unit="line", vocab_size=300)
    folder = tmp_path / "out/tokens"
    manifest, store, decoded = (
        json.loads((folder / "manifest.json").read_text()),
        read_store(folder),
        texts(folder.parent),
    )
    assert everything(folder.parent) == sorted(LINES + japanese)
    sizes = {}
    for split, rows in store.items():
        lengths = [len(ids) for _, ids in rows]
        assert rows and all(ids[0] == 2 and ids[-1] == 3 and min(ids[1:-1]) > 3 for _, ids in rows)
        assert [source for source, _ in rows] == ["en.txt" if text in LINES else "ja/a.txt" for text in decoded[split]]
        sizes[split] = {"sentences": len(rows), "stored_tokens": sum(lengths), "max_sequence_tokens": max(lengths)}
        sizes[split] |= {"prediction_pairs": sum(lengths) - len(rows), "characters": len("".join(decoded[split]))}
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("t*.*")}
    files |= {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("v*.bin")}
    assert manifest == {
        "status": "complete",
        "format": "vimeml_sentence_tokens_v1",
        "token_dtype": "uint16_le",
        "offset_dtype": "uint64_le",
        "offset_unit": "tokens",
        "vocab_size": 300,
        "special_ids": {"pad": 0, "unk": 1, "bos": 2, "eos": 3},
        "source_ids": {"en.txt": 0, "ja/a.txt": 1},
        "splits": sizes,
        "output_sha256": files,
    }
    assert report["splits"] == sizes and report["notes"] == []
    assert AutoTokenizer.from_pretrained(folder)(decoded["train"][0])["input_ids"] == store["train"][0][1][:-1]
    assert "matches its manifest" in verify_run(tmp_path / "out")


def test_the_tokenizer_sees_only_the_train_split(tmp_path):
    options = {"unit": "line", "vocab_size": 400, "validation_fraction": 0.3, "test_fraction": 0.3}
    tokenize_text(written(tmp_path / "all.txt", TEXT), tmp_path / "all", **options)
    tokenize_text(
        written(tmp_path / "train.txt", "\n".join(texts(tmp_path / "all")["train"])), tmp_path / "train", **options
    )
    assert snapshot(tmp_path / "all/tokens", "tokenizer.json") == snapshot(tmp_path / "train/tokens", "tokenizer.json")
    assert texts(tmp_path / "train")["test"] == []


def test_the_trainer_gets_a_bounded_and_even_share(tmp_path):
    text = "\n".join(f"{word * 4} {n}" for word in ("alpha", "omega") for n in range(2000))
    tokenize_text(written(tmp_path / "a.txt", text), tmp_path / "out", vocab_size=5000, train_characters=1000)
    vocabulary = Tokenizer.from_file(str(tmp_path / "out/tokens/tokenizer.json")).get_vocab()
    assert {"alpha" * 4, "omega" * 4} <= vocabulary.keys() and len(vocabulary) < 450


def test_a_repeat_never_straddles_the_splits(tmp_path):
    changes = [str, str.upper, lambda s: unicodedata.normalize("NFD", s), lambda s: s.replace(" ", " \u3000")]
    changes += [lambda s: s.replace("“", '"').replace("1", "１")]
    for number, change in enumerate(changes):
        written(tmp_path / f"in/{number}.txt", change(TEXT))
    tokenize_text(tmp_path / "in", tmp_path / "out", validation_fraction=0.3, test_fraction=0.3)
    for sentences in texts(tmp_path / "out").values():
        counts = Counter(int(sentence.split()[1]) for sentence in sentences)
        assert set(counts.values()) == {5} and 20 < len(counts) < 65


def test_documents_stay_whole(tmp_path):
    rows = [{"Text": f"Story {n} opens. Story {n} goes on.\r\nStory {n} ends."} for n in range(60)]
    write_jsonl(tmp_path / "a.jsonl", [*rows, {"Text": None}, {"Text": " "}])
    pl.DataFrame(rows).write_parquet(tmp_path / "b.parquet")
    pl.DataFrame(rows).write_csv(tmp_path / "c.csv")
    options = {"text_field": "text", "split_by": "document", "validation_fraction": 0.3, "test_fraction": 0.3}
    report = tokenize_text(tmp_path, tmp_path / "out", **options)
    for sentences in texts(tmp_path / "out").values():
        assert set(Counter(sentence.split()[1] for sentence in sentences).values()) == {9}
    assert "No text was in 2 rows." in report["findings"]
    assert tokenize_text(tmp_path, tmp_path / "out", **options) == report  # its own tables are no input


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "mac": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "spaced": lambda text: "\n \n" + text.replace("\n", " \t\n\n").rstrip(),
    "joined": lambda text: text.replace("\nLine 50", "\n\ufeffLine 50"),
}


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("unit", ["sentence", "line"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_text_as_people_save_it(tmp_path, way, unit):
    tokenize_text(written(tmp_path / "a [1].txt", SAVED_AS[way](TEXT)), tmp_path / "out", unit=unit)
    assert everything(tmp_path / "out") == sorted(LINES)


@given(
    st.text("aB .?\n\"'“”「」。と—-\u2028\xa0", max_size=120),
    st.sampled_from(["sentence", "line"]),
    st.booleans(),
    st.integers(2, 40),
)
def test_reading_loses_nothing_but_spaces(text, unit, unwrap, longest):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "LONGEST", longest)
        sentences = list(reading.SentenceReader(unit, unwrap=unwrap).sentences(io.StringIO(text)))
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(
        0 < len(sentence) <= longest and sentence == sentence.strip() and "\n" not in sentence for sentence in sentences
    )


def test_one_long_line_gives_the_same_sentences(monkeypatch):
    monkeypatch.setattr(reading, "LONGEST", 150)
    reader = reading.SentenceReader()
    assert list(reader.sentences(io.StringIO(" ".join(LINES)))) == LINES and reader.notes() == []
    assert len(list(reader.sentences(io.StringIO("word " * 100)))) == 4 and "in 3 places" in reader.notes()[0]


def test_wrapped_text_is_noticed_and_can_be_joined(tmp_path):
    lines = [
        f"The sentence with the number {n} runs on well past the edge\nof the page that it is printed on."
        for n in range(50)
    ]
    path = written(tmp_path / "book.txt", "A TITLE\n\n" + "\n".join(lines))
    assert "book.txt looks wrapped" in tokenize_text(path, tmp_path / "plain")["notes"][0]
    assert "wrapped" not in str(tokenize_text(path, tmp_path / "out", unwrap=True)["notes"])
    assert everything(tmp_path / "out") == sorted(["A TITLE", *(line.replace("\n", " ") for line in lines)])


def test_folders_globs_and_many_files(tmp_path):
    for number in range(300):
        written(tmp_path / f"in/{'ab'[number % 2]}/{number}.txt", f"File {number}.")
    written(tmp_path / "in/README.md", "Not corpus."), written(tmp_path / "in/a/empty.txt", "")
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    report = tokenize_text([tmp_path / "in", f"{tmp_path}/in/b/1*.txt", tmp_path / "in/b/../a/0.txt"], tmp_path / "out")
    assert everything(tmp_path / "out") == sorted(f"File {number}." for number in range(300))
    assert open_store(tmp_path / "out").manifest.source_ids == {"a": 0, "b": 1}
    assert "README.md" in str(report["notes"]) and "a/empty.txt" in str(report["notes"])


@pytest.mark.parametrize(("size", "dtype"), [(65_536, "uint16_le"), (65_537, "uint32_le")])
def test_a_given_tokenizer_keeps_its_ids(tmp_path, size, dtype):
    words = {f"w{number}": number for number in range(3, size)} | {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(2), tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "words.json"))
    path, options = (
        written(tmp_path / "a.txt", f"w7 w{size - 1} what w3"),
        {"validation_fraction": 0, "test_fraction": 0},
    )
    report = tokenize_text(path, tmp_path / "out", tokenizer=tmp_path / "words.json", **options)
    assert report["token_dtype"] == dtype and "1 unknown token" in str(report["notes"])
    prepare_indexes(tmp_path / "out", tmp_path / "index", 8)
    assert SentenceWindowDataset(tmp_path / "out", tmp_path / "index")[0]["labels"] == [7, size - 1, 0, 3, 2]


def test_a_models_tokenizer_and_another_stores(tmp_path, model_dir, tokenizer):
    path = written(tmp_path / "a.txt", TEXT.replace("</s>", "nothing"))
    tokenize_text(path, tmp_path / "one", tokenizer=model_dir)
    for (_, ids), text in zip(
        read_store(tmp_path / "one/tokens")["test"], texts(tmp_path / "one")["test"], strict=True
    ):
        assert ids[1:] == [*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    tokenize_text(path, tmp_path / "own")
    for source in ("one", "own"):
        tokenize_text(path, tmp_path / "again", tokenizer=tmp_path / source, overwrite=True)
        assert snapshot(tmp_path / "again/tokens", "*.bin") == snapshot(tmp_path / source / "tokens", "*.bin")


BAD = {
    "matches no file": {"inputs": "nothing*.txt"},
    "inputs is empty": {"inputs": []},
    "holds no .txt": {"inputs": "tables"},
    "is a table. Give text_field": {"inputs": "tables/a.jsonl"},
    "a.jsonl, line 1: there is no 'txt'.*Did you mean 'text'": {"inputs": "tables", "text_field": "txt"},
    "a.jsonl, line 2: 'text' is int": {"inputs": "tables", "text_field": "text"},
    "line 1: 'half' holds": {"inputs": "tables", "text_field": "half"},
    "There is no text": {"inputs": "blank.txt"},
    "not UTF-8": {"inputs": "sjis.txt"},
    "vocab_size must be at least 260": {"vocab_size": 100},
    "unit must be": {"unit": "paragraph"},
    "language must be": {"language": "Japanese"},
    "leave nothing for train": {"test_fraction": 0.95},
    "test_fraction must be": {"test_fraction": 10},
    "blank.txt is not a tokenizer.json": {"tokenizer": "blank.txt"},
    "holds no tokenizer": {"tokenizer": "tables"},
    "Leave vocab_size out": {"tokenizer": "out", "vocab_size": 999},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_and_changes_nothing(tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "tables/a.jsonl", '{"text": "Hi.", "half": "\\ud83d"}\n{"text": 7}\n')
    written(tmp_path / "blank.txt", " \n"), written(tmp_path / "sjis.txt", "雨が降ってきた。".encode("shift_jis"))
    tokenize_text(out="out")
    before = snapshot(tmp_path / "out")
    pytest.raises(InputError, tokenize_text, out="out", overwrite=True, **BAD[message]).match(message)
    assert snapshot(tmp_path / "out") == before


def test_a_used_folder_is_kept_mended_or_refused(tmp_path, monkeypatch):
    source, out = shutil.copytree(sample_path("text"), tmp_path / "in"), tmp_path / "out"
    report, before = tokenize_text(source, out), snapshot(out / "tokens")
    (out / "tokens/train.tokens.bin").write_bytes(b"")
    assert tokenize_text(source, out) == report and snapshot(out / "tokens") == before
    monkeypatch.setattr(tokenizing, "Spool", None)
    assert tokenize_text(source := source.rename(tmp_path / "moved"), out) == report
    pytest.raises(InputError, tokenize_text, source, out, seed=1).match("seed = 42")
    pytest.raises(InputError, tokenize_text, source, out, resume=False).match("already holds a run")
    written(source / "ferry.txt", "Changed.")
    pytest.raises(InputError, tokenize_text, source, out).match(r"new, changed or gone: ferry.txt\)")


def test_a_full_disk_at_any_write_leaves_no_false_store_and_can_be_finished(tmp_path, monkeypatch):
    tokenize_text(out=tmp_path / "whole", seed=1)
    tokenize_text(out=tmp_path / "old")
    stores, write = [snapshot(tmp_path / name / "tokens") for name in ("whole", "old")], runs.write_manifest
    for allowed in range(0, 18, 2):
        out, left = shutil.copytree(tmp_path / "old", tmp_path / str(allowed)), iter(range(allowed))

        def failing(*arguments, left=left):
            if next(left, None) is None:
                raise OSError(28, "No space left on device")
            write(*arguments)

        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(runs, "write_manifest", failing)
            tokenize_text(out=out, seed=1, overwrite=True)
        assert not (out / "tokens/manifest.json").exists() or snapshot(out / "tokens") in stores
        tokenize_text(out=out, seed=1, overwrite=True)
        assert snapshot(out / "tokens") == stores[0]


@pytest.mark.slow
def test_the_command_finishes_a_killed_run(tmp_path):
    path = written(tmp_path / "a.txt", "\n".join(f"Sentence {n} of many." for n in range(60_000)))
    arguments = ["run", "tokenize", "--inputs", path, "--vocab-size", "400", "--out", tmp_path / "out"]
    process = subprocess.Popen([WORKBENCH, *arguments])
    wait_for(lambda: any((tmp_path / "out").glob(".*-tmp")))
    process.send_signal(signal.SIGKILL)
    process.wait()
    with runs.locked(tmp_path / "out", wait=60):  # the kernel dies with the command
        assert not (tmp_path / "out/tokens/manifest.json").exists()
    assert workbench(*arguments).returncode == 0
    tokenize_text(path, tmp_path / "whole", vocab_size=400)
    assert snapshot(tmp_path / "out/tokens") == snapshot(tmp_path / "whole/tokens")
    assert (
        not list((tmp_path / "out").rglob("*-tmp")) and "60,000 sentences" in (tmp_path / "out/report.html").read_text()
    )


@pytest.mark.parametrize(
    "marked",
    [
        "こんにちは。|iPhoneを買った。|macも買った。",
        "I like it. |iPhones are good. |eBay is too.",
        "hey there. |how are you? |see you soon, Ann. |ok bye.",
        "Oh! my dear. |“Is it?” she said... and left.",
        "「はい。」|ところが雨だ。|「はい。」と言った。",
        "“_Mr. Darcy_ is here.”",
    ],
)
def test_where_sentences_end(marked):
    found = reading.SentenceReader().sentences(io.StringIO(marked.replace("|", "")))
    assert list(found) == [part.strip() for part in marked.split("|")]


def test_what_a_given_tokenizer_loses_or_adds_is_reported(tmp_path):
    def tokenized(model, special, text):
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(special)
        tokenizer.save(str(tmp_path / "given.json"))
        options = {"tokenizer": tmp_path / "given.json", "unit": "line", "overwrite": True}
        report = tokenize_text(written(tmp_path / "a.txt", text), tmp_path / "out", **options)
        return report["special_ids"], " ".join(report["notes"])

    words = {"<PAD>": 0, "??": 1, "<BOS>": 2, "<Eos>": 3, "hello": 4}
    ids, notes = tokenized(models.WordLevel(words, unk_token="??"), list(words)[:4], "hello zz yy\nqq\nhello <Eos>")
    assert ids == {"pad": 0, "unk": 1, "bos": 2, "eos": 3}
    assert "3 unknown tokens" in notes and "eos inside 1 sentence." in notes
    assert "deleted all of 2 sentences" in tokenized(models.BPE({"a": 0}, []), ["</s>"], "a\n日本\n語")[1]


def test_a_store_with_another_tokenizer_is_refused(tmp_path, tokenizer):
    tokenize_text(out=tmp_path)
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokens/tokenizer.json"))
    with pytest.raises(InputError, match="not the tokenizer that the store's manifest lists"):
        store_tokenizer(open_store(tmp_path))
    with pytest.raises(InputError, match="is the store itself"):
        prepare_indexes(tmp_path, tmp_path / "tokens", 8)
