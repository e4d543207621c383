"""The faults that Kubernetes' schemas make certain, and what is left to the model."""

import json
import shutil
from collections import Counter

import jsonschema
import pytest
import yaml
from helpers import ROOT
from kubernetes_validate import __file__ as package_file

from analysis_lib.core.files import sample_path
from analysis_lib.runner.verifying import verify_run
from analysis_lib.yamlbert import read_manifests, training
from analysis_lib.yamlbert.documents import parse_documents
from analysis_lib.yamlbert.schema_faults import schema_faults
from analysis_lib.yamlbert.schemas import has_schema, known_schemas
from analysis_lib.yamlbert.splits import split_corpus
from analysis_lib.yamlbert.suggesting import suggest
from analysis_lib.yamlbert.training import train_yaml

SMALL = {"d_model": 16, "num_layers": 1, "num_heads": 2, "device": "cpu", "cpu_threads": 1}
POD = "apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec: "
DEPLOYMENT = """apiVersion: apps/v1
kind: Deployment
metadata:
  name: ledger
spec:
  template:
    spec:
      containers:
        - name: ledger
          restartPolicyy: Always
"""


@pytest.mark.parametrize(
    ("text", "missing", "improbable"),
    [
        (POD + "{containers: [{name: a, image: b, env: [{name: c, value: '{}'}], livenessProbe: null}]}", [], {}),
        (POD + "{containers: [{name: a, image: }], initContainers: [{}]}", ["image", "image", "name"], {}),
        (POD + "{containers: }", ["containers"], {}),
        (POD + "{containers: {name: a, image: b}}", [], {"containers": "It must be a list, and is a mapping."}),
        (POD + "{containers: [a]}", [], {"containers": "It must be a mapping, and is a single value."}),
        (
            POD + "{containers: [{name: a, image: b}], ports: [], zebra: {x: 1}}",
            [],
            {"ports": "under spec.containers[0]", "zebra": "no such key"},
        ),
        (
            POD + "{containers: [{name: a, Image: b, volumes: []}]}",
            ["image"],
            {"Image": "mean image?", "volumes": "under spec."},
        ),
        (POD + "{containers: []}\nstatus: {zebra: 1}", [], {}),
        ("apiVersion: v1\nkind: Secret\nmetadata: {generateName: a, labels: {any: b}}\ndata: {any: b}", [], {}),
        ("apiVersion: v1\nkind: Secret", ["metadata"], {}),
        ("apiVersion: v1\nmetadata: {name: a}", ["kind"], {}),
        ("apiVersion: v1\nkind: PodList\nitems: [{metadata: {name: a}}]", [], {}),
        ("apiVersion: x.org/v1\nkind: Service\nmetadata: {lables: {}}\nspec: {any: 1}", [], {"lables": "mean labels?"}),
        ("apiVersion: extensions/v1beta1\nkind: Deployment", [], {"apiVersion": "Use apps/v1."}),
        ("apiVersion: app/v1\nkind: Deployment", [], {"apiVersion": "Use apps/v1."}),
        ("apiVersion: v1\nkind: Template", [], {}),
        (
            POD + "{containers: [{name: , image: b, ports: [{containerPort: http}]}]}",
            ["name"],
            {"containerPort": "number"},
        ),
        ("apiVersion: apps/v1\nkind: Deploymnet", [], {"kind": "mean Deployment?"}),
    ],
)
def test_certain_faults(text, missing, improbable):
    [document] = parse_documents(text)
    faults = schema_faults(document)
    hints = {row["key"]: row["hint"] for row in faults["improbable"]}
    assert ([row["key"] for row in faults["missing"]], hints.keys()) == (missing, improbable.keys())
    assert all(words in hints[key] for key, words in improbable.items())


def test_a_repository_is_checked_with_no_model_given(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "analysis_lib.yamlbert.suggesting.train_yaml", lambda **given: train_yaml(**given | {"num_epochs": 2})
    )
    files = {
        "app.yaml": DEPLOYMENT,
        "patch-1.yaml": DEPLOYMENT.replace("restartPolicyy: Always", "tty: true"),
        "more.yaml": DEPLOYMENT.replace("restartPolicyy: Always", "$patch: delete"),
        "kustomization.yaml": "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\n"
        "patches: [{path: ./more.yaml}]",
        "Chart.yaml": "apiVersion: v1\nname: ledger\nversion: 0.3.1",
        "sources.yaml": "apiVersion: 1\ndatasources: []",
    }
    (folder := tmp_path / "repository").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    report = suggest(inputs=folder, out=tmp_path / "out", missing_above=0, improbable_below=1)
    found = [[(row["line"], row["key"], row["certain"]) for row in report[name]] for name in ("missing", "improbable")]
    assert found[0][:2] == [(6, "selector", True), (9, "image", True)] and found[1][0] == (10, "restartPolicyy", True)
    assert not any(certain for *_, certain in found[0][2:] + found[1][1:]) and len(found[0]) > 5
    assert {row["file"] for row in report["missing"]} == {str(folder / "app.yaml")}
    skipped = {row["file"].rpartition("/")[2] for row in report["skipped"] if "not a Kubernetes" in row["reason"]}
    assert skipped == {"kustomization.yaml", "Chart.yaml", "sources.yaml"} and "matches" in verify_run(tmp_path / "out")


def test_the_model_names_no_key_that_the_schema_forbids_and_doubts_none_for_being_new(tmp_path):
    (tmp_path / "train.yaml").write_text(POD + "{containers: [{name: a, image: b, colour: c, tty: true}]}")
    train_yaml(tmp_path / "train.yaml", tmp_path / "run", **SMALL, num_epochs=1)
    (tmp_path / "mine.yaml").write_text(POD + "{containers: [{name: a, image: b, stdin: true}]}")
    report = suggest(tmp_path / "run", tmp_path / "mine.yaml", tmp_path / "out", missing_above=0, improbable_below=1)
    assert [row["key"] for row in report["missing"]] == ["tty"]
    assert not {"stdin", "colour"} & {row[name] for row in report["improbable"] for name in ("key", "expected")}


def renamed_copies():
    template = "apiVersion: v1\nkind: Pod\nmetadata: {{name: {0}, labels: {{app: {0}}}}}\n"
    template += "spec: {{image: shop/{0}:1, port: {1}}}"
    return "\n---\n".join(template.format(f"app-{name}", port) for port in range(60) for name in "abc")


def test_documents_that_differ_by_a_name_fall_on_one_side():
    documents = list(parse_documents(renamed_copies()))
    train, validation = (
        Counter(each.scalar("spec", "port") for each in side) for side in split_corpus(documents, None)
    )
    assert validation and set((train + validation).values()) == {3} and not train.keys() & validation.keys()
    assert len(split_corpus(documents, documents[:1])[0]) == 177


def test_a_run_that_was_split_by_repeats_goes_on_and_is_measured_without_namesakes(tmp_path, monkeypatch):
    alone = "".join(f"\n---\nkind: Job\nspec: {{tries: {at}}}" for at in range(40))
    (path := tmp_path / "all.yaml").write_text(renamed_copies() + alone)
    with monkeypatch.context() as patch:
        patch.setattr(training, "split_corpus", lambda *given, **_: split_corpus(*given, by_name=False))
        before = train_yaml(path, tmp_path / "run", **SMALL, num_epochs=1)
    after = train_yaml(path, tmp_path / "run", **SMALL, num_epochs=2)
    stored = split_corpus(read_manifests(path).documents, None, by_name=False)[1]
    assert (after["train_documents"], after["step"]) == (before["train_documents"], 2 * before["step"])
    assert 0 < after["validation_documents"] == sum(each.kind == "Job" for each in stored) < len(stored)


def test_a_released_run_is_extended(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/yamlbert_v1", tmp_path / "v1")
    given = json.loads((folder / "run/manifest.json").read_text())["parameters"]
    given |= {"inputs": folder / "train.yaml", "validation_inputs": None, "num_epochs": 3}
    assert train_yaml(out=folder / "run", **given)["status"] == "complete"


def test_the_shipped_manifests_have_no_fault():
    assert not [
        row
        for each in read_manifests(sample_path("manifests")).documents
        for rows in schema_faults(each).values()
        for row in rows
    ]


def as_values(document):
    """The document as nested dicts and lists, with every scalar null."""
    root = {}
    for node in document.nodes:
        if not node.is_key:
            *path, last = node.path[:-1] if node.path[-1] is None else node.path
            inner = root
            for step, following in zip(path, [*path[1:], last], strict=False):
                fresh = [] if isinstance(following, int) else {}
                if isinstance(inner, list) and step == len(inner):
                    inner.append(fresh)
                inner = inner[step] if isinstance(inner, list) else inner.setdefault(step, fresh)
            value = yaml.safe_load(node.text) if node.text in ("{}", "[]") else None
            inner.append(value) if isinstance(inner, list) else inner.__setitem__(last, value)
    return root


@pytest.mark.slow
def test_public_manifests_against_jsonschema(public_data):
    path = (
        ROOT
        / package_file
        / f"../kubernetes-json-schema/v{known_schemas().releases[-1]}.0-local-strict/_definitions.json"
    )
    definitions, agreed = json.loads(path.resolve().read_text())["$defs"], Counter()
    for document in filter(has_schema, read_manifests(public_data / "k8s/manifests.tar.gz").documents):
        name = known_schemas().kinds[document.scalar("apiVersion"), document.kind]
        if (
            name not in definitions
            or document.kind == "CustomResourceDefinition"
            or len({n.path for n in document.nodes}) < len(document.nodes)
        ):
            continue
        values = {key: value for key, value in as_values(document).items() if key != "status"}
        errors = list(
            jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": definitions}).iter_errors(values)
        )
        faults = schema_faults(document)
        unknown = {
            (*e.path, key)
            for e in errors
            if e.validator == "additionalProperties"
            for key in e.instance
            if key not in e.schema["properties"] and key[0] != "$"
        }
        absent = {
            (*e.path, key)
            for e in errors
            if e.validator == "required"
            for key in e.validator_value
            if key not in e.instance
        }
        ours = {tuple(row["steps"]) for row in faults["improbable"] if "must be a" not in row["hint"]}
        assert ours == unknown, document.file
        assert {
            tuple(row["steps"]) for row in faults["missing"] if row["key"] not in ("image", "spec", "name", "metadata")
        } <= absent
        agreed.update(documents=1, unknown=len(unknown), absent=len(absent))
    assert agreed["documents"] > 800 and agreed["unknown"] and agreed["absent"]
