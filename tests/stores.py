"""Token stores written and read with `struct`, as another program would. Nothing here uses the library."""

import hashlib
import json
import struct

SPLITS = ("train", "validation", "test")


def sentences_of(lengths, first_id=4):
    """Sentences of those lengths, bos and eos included, in which no other id occurs twice."""
    sentences = []
    for length in lengths:
        sentences.append([2, *range(first_id, first_id + length - 2), 3])
        first_id += length - 2
    return sentences


def write_store(folder, train, validation=(), test=(), wide=False, hashed=False, pad=0):
    """A store whose manifest has only the keys that the format requires."""
    folder.mkdir(parents=True, exist_ok=True)
    splits = dict(zip(SPLITS, (train, validation, test), strict=True))
    for split, sentences in splits.items():
        tokens, offsets = [token for sentence in sentences for token in sentence], [0]
        for sentence in sentences:
            offsets.append(offsets[-1] + len(sentence))
        (folder / f"{split}.tokens.bin").write_bytes(struct.pack(f"<{len(tokens)}{'I' if wide else 'H'}", *tokens))
        (folder / f"{split}.offsets.bin").write_bytes(struct.pack(f"<{len(offsets)}Q", *offsets))
        (folder / f"{split}.sources.bin").write_bytes(bytes(source_of(n) for n in range(len(sentences))))
    manifest = {
        "status": "complete",
        "format": "vimeml_sentence_tokens_v1",
        "token_dtype": "uint32_le" if wide else "uint16_le",
        "offset_dtype": "uint64_le",
        "offset_unit": "tokens",
        "vocab_size": 2**20 if wide else 60_000,
        "special_ids": {"pad": pad, "unk": 1, "bos": 2, "eos": 3},
        "source_ids": {"web": 0, "<b>books": 200},
        "splits": {
            split: {
                "sentences": len(sentences),
                "stored_tokens": sum(map(len, sentences)),
                "prediction_pairs": sum(len(sentence) - 1 for sentence in sentences),
                "max_sequence_tokens": max(map(len, sentences), default=0),
            }
            for split, sentences in splits.items()
        },
        "output_sha256": {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.glob("*.bin") if hashed},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def source_of(sentence_index):
    return 200 * (sentence_index % 3 == 1)


def read_store(folder):
    """For each split, its sentences as (source name, ids)."""
    manifest, found = json.loads((folder / "manifest.json").read_bytes()), {}
    names = {number: name for name, number in manifest["source_ids"].items()}
    kind = {"uint16_le": "<H", "uint32_le": "<I"}[manifest["token_dtype"]]
    for split in SPLITS:
        tokens = [token for (token,) in struct.iter_unpack(kind, (folder / f"{split}.tokens.bin").read_bytes())]
        offsets = [offset for (offset,) in struct.iter_unpack("<Q", (folder / f"{split}.offsets.bin").read_bytes())]
        places = zip((folder / f"{split}.sources.bin").read_bytes(), offsets[:-1], offsets[1:], strict=True)
        found[split] = [(names[source], tokens[start:stop]) for source, start, stop in places]
    return found


def windows_of(sentences, context):
    """The items of a window dataset, by the definition."""
    return [
        {
            "input_ids": sentence[:-1][start : start + context],
            "labels": sentence[1:][start : start + context],
            "window_start": start,
            "sentence_index": number,
            "source_id": source_of(number),
        }
        for number, sentence in enumerate(sentences)
        for start in range(0, len(sentence) - 1, context)
    ]


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def poke(path, kind, place, value):
    """Overwrite the number at `place` of a file."""
    data = bytearray(path.read_bytes())
    struct.pack_into(kind, data, place * struct.calcsize(kind), value)
    path.write_bytes(data)
