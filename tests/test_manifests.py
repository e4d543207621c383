"""From files of YAML to nodes, windows and masks."""

import gzip
import io
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.yamlbert import Vocabularies, YamlDataset, collate_fn, read_manifests
from analysis_lib.yamlbert.documents import Document, parse_documents
from analysis_lib.yamlbert.masking import gapped_view, plain_view
from analysis_lib.yamlbert.nodes import Window, distances, windows
from analysis_lib.yamlbert.splits import split_corpus
from analysis_lib.yamlbert.vocabulary import FIRST_WORD, GAP, MASK

WORDS = st.sampled_from(["a", "b", "on", "010", "=", "x.y/z", "2024-01-31", "é 鶴", "", "---", "a\n---\nb", "1"])
TREES = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4), max_leaves=25
)
OBJECTS = st.dictionaries(WORDS, TREES, max_size=4).map(lambda rest: {"kind": "Thing", **rest})


def one(text):
    [document] = parse_documents(text)
    return document


def by_definition(value, path=(), depth=0, in_list=False):
    """Text, path, type, depth and sibling index, from loaded Python values."""
    for index, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
        text = item if isinstance(item, str) else None if item else str(item)
        if isinstance(value, dict):
            yield key, (*path, key), 2 * in_list, depth, index
            if text is None:
                yield from by_definition(item, (*path, key), depth + 1)
            else:
                yield text, (*path, key, None), 2 * in_list + 1, depth, index
        elif text is None:
            yield from by_definition(item, (*path, key), depth, True)
        else:
            yield text, (*path, key), 3, depth, index


@given(st.lists(OBJECTS, min_size=1, max_size=3), st.booleans())
def test_nodes_and_distances_are_their_definitions(objects, flow):
    text = yaml.safe_dump_all(objects, sort_keys=False, default_flow_style=flow, allow_unicode=True)
    for document, value in zip(parse_documents(text), objects, strict=True):
        assert [(*node[:2], *node[3:]) for node in document.nodes] == list(by_definition(value))
        above = [{node.path[:n] for n in range(len(node.path) + 1)} for node in document.nodes]
        assert distances(document.nodes).tolist() == [[len(a ^ b) for b in above] for a in above]


@given(OBJECTS, st.integers(8, 20))
def test_windows_hold_every_node_once(value, most):
    nodes = one(yaml.safe_dump(value, sort_keys=False)).nodes
    parts = windows(nodes, most)
    assert [node for part in parts for node in part.nodes[part.context :]] == nodes
    for part in parts:
        assert len(part.nodes) <= most and part.nodes[:2] == nodes[:2] and part.nodes[part.context].path[-1] is not None


@given(st.text("ab: -\n#[]{}&*<|'\"%!?.,\t\x85\x00", max_size=40))
def test_no_text_crashes_the_reader(text):
    text = "kind: A\n" + text
    found = list(parse_documents(text))
    assert found and all(1 <= item.line <= text.count("\n") + 2 for item in found)


def test_scalars_stay_as_written_and_merges_are_pyyamls():
    document = one(
        "kind: A\non: off\nop: =\nmode: 0644\nday: 2024-02-30\nn: 1_000.50\nnone: ~\n1: !Ref x\nkey: a\nkey: b"
    )
    assert (
        " ".join(node.text for node in document.nodes[2:])
        == "on off op = mode 0644 day 2024-02-30 n 1_000.50 none ~ 1 x key a key b"
    )
    text = "kind: A\np: &p {a: x, b: x}\nq: &q {<<: *p, b: y, c: y}\nr: {d: z, <<: [*q, {a: w, e: w}], c: z}\ns: [*p]"
    assert one(text).digest == one(yaml.safe_dump(yaml.safe_load(text))).digest


BROKEN = {
    "a: [1,\n": (5, "expected"),
    "a: *nowhere": (4, "no finished anchor"),
    "a: &a [*a]": (4, "no finished anchor"),
    "a: {<<: 1}": (4, "not a mapping"),
    "a: 1\n\tb: 2": (5, "tab"),
    "a: 1\nb: \x01": (5, "control characters"),
    "a: " + "[" * 100_000: (4, "nest"),
    "a: 1\n{{- if .Values.x }}\nb: 1": (5, "template"),
    "a: {{ name }}": (4, "template"),
    'a: 1\nb: "{{ .Values.image }}"': (5, "template"),
    'a: x-{{ include "chart.name" . }}': (4, "template"),
    'a: "{{ $labels.job }}"\nb: 1\nc: 1\n d: 1': (7, "not allowed"),
}


@pytest.mark.parametrize("body", BROKEN, ids=lambda body: body[:30])
def test_a_broken_document_is_listed_and_its_neighbours_are_kept(body):
    first, skipped, last = parse_documents(f"kind: A\n---\nkind: B\n{body}\n---\nkind: C".replace("\n\n", "\n"))
    assert (first.kind, last.kind, skipped.line) == ("A", "C", BROKEN[body][0]) and BROKEN[body][1] in skipped.reason


def test_lines_lists_and_things_that_are_not_objects():
    text = '%YAML 1.1\n---\nkind: PodList\nnote: "a\u2028b"\nitems:\n- spec: {s: "a\u2028b"}\n- 3\n'
    pod, number, values = parse_documents(text + "...\nreplicas: 2\n---\n# none\n")
    assert (pod.kind, pod.line, pod.nodes[-1].text, number.line, values.line) == ("Pod", 6, "a\u2028b", 7, 9)
    assert isinstance(one("kind: ConfigMap\nchart: |\n  {{ .Values.x }}"), Document)


TEXT = "kind: Pod\nmetadata:\n  name: café\n---\nkind: Job\n"


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_files_as_people_save_them_in_folders_and_archives(tmp_path):
    saved = {f"{code}.yaml": TEXT.replace("\n", "\r\n").encode(code) for code in ("utf-8-sig", "utf-16", "cp1252")}
    saved |= {"A.YML": TEXT.encode(), "bad.yaml": b"\0\1\2" * 9, "notes.md": b"x", "._junk.yaml": b"\0"}
    (tmp_path / "in/deep").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for name, data in saved.items():
            (tmp_path / "in/deep" / name).write_bytes(data), zipped.writestr(f"deep/{name}", data)
            (member := tarfile.TarInfo(f"./deep/{name}")).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    expected = [document.nodes for document in parse_documents(TEXT)]
    for inputs in (["in", "in/deep/A.YML"], ["in/*/*.[yY]*"], ["a.zip"], ["a.tar.gz"], ["a.tar.gz/deep"]):
        corpus = read_manifests([tmp_path / name for name in inputs])
        assert [document.nodes for document in corpus.documents] == expected * 4
        assert [item.file.rpartition("/")[2] for item in corpus.skipped] == ["bad.yaml"]
    (tmp_path / "one.yaml.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert len(read_manifests(tmp_path / "one.yaml.gz").documents) == 2
    (tmp_path / "cut.tgz").write_bytes((tmp_path / "a.tar.gz").read_bytes()[:-60])
    refusals = {
        "cut.tgz": "damaged",
        "a.zip/shallow": "holds no .yaml",
        "typo": "does not exist",
        "in/deep/notes.md": "line 1",
    }
    for name, message in refusals.items():
        with pytest.raises(InputError, match=message):
            read_manifests(tmp_path / name)


def test_nothing_in_an_archive_is_lost_in_silence(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, data in {"a.yaml": TEXT.encode(), "b.yaml.gz": gzip.compress(TEXT.encode()), "chart.tgz": b"x"}.items():
        (folder / name).write_bytes(data)
    (folder / "hard.yaml").hardlink_to(folder / "a.yaml"), (folder / "soft.yaml").symlink_to("a.yaml")
    (folder / "gone.yaml").symlink_to("nowhere")
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(folder, "in")
    for name in ("in", "in/*", "all.tar"):
        corpus = read_manifests(tmp_path / name)
        assert len(corpus.documents) == 8
        assert [item.file.rpartition("/")[2] for item in corpus.skipped] == ["chart.tgz", "gone.yaml"]
    whole = (tmp_path / "all.tar").read_bytes()
    for size in range(512, len(whole.rstrip(b"\0")) + 512, 512):
        (tmp_path / "cut.tar").write_bytes(whole[:size])
        with pytest.raises(InputError, match="damaged"):
            read_manifests(tmp_path / "cut.tar")


def test_a_named_object_is_no_list_and_an_alerts_template_is_no_chart():
    assert one("kind: AllowList\nmetadata: {name: a}\nitems: [{cidr: b}]").kind == "AllowList"
    assert one("kind: Config\ntitle: '{{ template \"chat.title\" . }}'").kind == "Config"


def test_repeats_never_straddle_the_split():
    texts = [f"kind: A\nn: {n}" for n in range(300)] + [f"# again\nn: '{n}'\nkind: A" for n in range(300)]
    train, validation = (
        {int(n.text) for d in side for n in d.nodes if n.text.isdigit()}
        for side in split_corpus(list(map(one, texts)), None)
    )
    assert not train & validation and len(train | validation) == 300 and 15 < len(validation) < 50


@pytest.fixture(scope="module")
def documents():
    return read_manifests(sample_path("manifests")).documents


def test_masks_are_15_percent_80_10_10_and_pure(documents):
    dataset, fates = YamlDataset(documents), Counter()
    vocabularies = dataset.vocabularies
    for index, document in enumerate(documents):
        plain = plain_view(document.nodes, vocabularies)["token_ids"]
        for item in (dataset[epoch, index] for epoch in range(60)):
            for place, node in enumerate(document.nodes):
                simple, kind, token = (item[name][place] for name in ("simple_labels", "kind_labels", "token_ids"))
                if simple == kind == -100:
                    assert token == plain[place]
                    fates["left"] += node.is_key
                    continue
                parent = ["", *(step for step in node.path if isinstance(step, str))][-2]
                if node.depth == 1 and parent != "metadata":
                    assert (vocabularies.kind[kind], simple) == ((document.kind, parent, node.text), -100)
                else:
                    assert (vocabularies.simple[simple], kind) == ((parent, node.text), -100)
                assert token == MASK or FIRST_WORD <= token < FIRST_WORD + len(vocabularies.keys)
                fates["masked" if token == MASK else "same" if token == plain[place] else "random"] += 1
    shares = [fates[name] / fates.total() for name in ("left", "masked", "random", "same")]
    assert shares == pytest.approx([0.85, 0.12, 0.015, 0.015], rel=0.15) and abs(shares[0] - 0.85) < 0.005
    alone, reseeded = YamlDataset(documents[1:2], vocabularies), YamlDataset(documents, seed=1)
    alone.set_epoch(4)
    torch.testing.assert_close(collate_fn([alone[0]]), collate_fn([dataset[4, 1]]))
    assert not np.array_equal(reseeded[4, 2]["token_ids"], dataset[4, 2]["token_ids"])


def test_unknown_targets_are_counted_and_have_no_label():
    dataset = YamlDataset(
        [one("kind: B\nspec: {a: 1}\nnew: 1")], Vocabularies.of([one("kind: A\nspec: {a: 1}")]), mask_rate=1
    )
    assert (
        dataset.unknown_targets == 2
        and (dataset[0]["simple_labels"] >= 0).sum() == 2
        and (dataset[0]["kind_labels"] < 0).all()
    )


def test_a_gaps_label_is_a_key_that_its_mapping_lost(documents):
    vocabularies, draw, labelled = Vocabularies.of(documents), np.random.default_rng(0), 0
    for document in documents:
        nodes, item = gapped_view(
            Window(document.nodes, 0), document.kind, vocabularies, draw.random((len(document.nodes), 3))
        )
        lost = {node.path for node in document.nodes if node.is_key} - {node.path for node in nodes}
        for place in np.flatnonzero(item["token_ids"] == GAP):
            head = "kind" if item["kind_labels"][place] >= 0 else "simple"
            target = getattr(vocabularies, head)[item[f"{head}_labels"][place]]
            gone = {path[-1] for path in lost if path[:-1] == nodes[place].path[:-1]}
            assert target[-1] in gone if gone else target == ()
            siblings = [n.sibling for n in nodes[place + 1 :] if n.is_key and n.path[:-1] == nodes[place].path[:-1]]
            assert siblings == list(range(len(siblings)))  # a hole in the numbers would give the answer away
            labelled += bool(gone)
    assert labelled > 20


@pytest.mark.slow
def test_the_public_manifests_are_all_read(public_data):
    corpus = read_manifests(public_data / "k8s")
    with tarfile.open(public_data / "k8s/manifests.tar.gz") as tar:
        loaded = [d for m in tar if m.isfile() for d in yaml.load_all(tar.extractfile(m), yaml.CBaseLoader) if d]
    objects = [item for d in loaded for item in (d["items"] if d["kind"].endswith("List") else [d])]
    assert len(loaded) == 1476 and not corpus.skipped
    for document, value in zip(corpus.documents, objects, strict=True):
        assert {node[:2] for node in document.nodes} >= {
            node[:2] for node in by_definition(value) if "<<" not in node[1]
        }
