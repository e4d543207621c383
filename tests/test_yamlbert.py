"""YAML-BERT's model, trainer and pipelines."""

import json
import shutil
import signal

import polars as pl
import pytest
import torch
from helpers import ROOT, snapshot, workbench
from torch.nn import functional
from trainings import load, plain, untimed

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.runner.verifying import verify_run
from analysis_lib.training.updates import Updater
from analysis_lib.yamlbert import (
    YamlBertConfig,
    YamlBertModel,
    YamlBertTrainer,
    YamlDataset,
    collate_fn,
    load_yaml_model,
    read_manifests,
    training,
)
from analysis_lib.yamlbert.masking import plain_view
from analysis_lib.yamlbert.model import INPUTS
from analysis_lib.yamlbert.planted_faults import measure_suggestions
from analysis_lib.yamlbert.suggesting import suggest
from analysis_lib.yamlbert.training import train_yaml
from analysis_lib.yamlbert.vocabulary import MASK

SMALL = {
    "d_model": 16,
    "num_layers": 1,
    "num_heads": 2,
    "batch_size": 16,
    "lr": 0.01,
    "device": "cpu",
    "cpu_threads": 1,
}
SAMPLES = sample_path("manifests")


@pytest.fixture(scope="module")
def dataset():
    return YamlDataset(read_manifests(SAMPLES).documents, gap_share=0.3, value_blur=0.2)


def new_model(dataset, **changes):
    torch.manual_seed(0)
    return YamlBertModel(YamlBertConfig(**SMALL | changes), dataset.vocabularies)


def reference_states(model, item, with_distances):
    """One document by the definition, with no padding and no packing."""
    embedding, item = model.embedding, {name: torch.tensor(array).long() for name, array in item.items()}
    tables = [embedding.values if kind % 2 else embedding.keys for kind in item["node_types"]]
    x = torch.stack([table.weight[token] for table, token in zip(tables, item["token_ids"], strict=True)])
    places = {"depth": item["depths"], "sibling": item["sibling_indices"], "order": torch.arange(len(x))}
    used = {"full": "depth sibling", "no_depth": "sibling", "no_sibling": "depth", "sequential": "order"}
    positions = sum(embedding.positions[name](places[name]) for name in used[model.config.tree_pos_variant].split())
    x = embedding.norm(x + embedding.types(item["node_types"]) + positions)
    bias = model.distance_bias[item["tree_distances"].clamp(max=15)].permute(2, 0, 1) * with_distances
    for block in model.blocks:
        q, k, v = block.query_key_value(block.attention_norm(x)).view(len(x), 3, 2, 8).permute(1, 2, 0, 3)
        x = x + block.attention_output(((q @ k.mT / 8**0.5 + bias).softmax(-1) @ v).transpose(0, 1).flatten(1))
        x = x + block.down(functional.silu(block.gate(block.mlp_norm(x))) * block.up(block.mlp_norm(x)))
    return model.norm(x)


@pytest.mark.parametrize("with_distances", [True, False])
@pytest.mark.parametrize("variant", ["full", "no_depth", "no_sibling", "sequential"])
def test_the_model_and_its_loss_are_their_definitions(dataset, variant, with_distances):
    model, items = new_model(dataset, tree_pos_variant=variant, num_layers=2).eval(), [dataset[n] for n in range(9)]
    batch = collate_fn(items)
    simple, kind = model(*map(batch.get, INPUTS), batch["tree_distances"] if with_distances else None)
    states = torch.cat([reference_states(model, item, with_distances) for item in items])
    real, expected = ~batch["padding_mask"], {"simple": model.simple_head(states), "kind": model.kind_head(states)}
    torch.testing.assert_close({"simple": simple[real], "kind": kind[real]}, expected, atol=2e-5, rtol=1e-4)
    means = {head: functional.cross_entropy(expected[head], batch[f"{head}_labels"][real]).item() for head in expected}
    loss, parts = model.compute_loss(simple, batch["simple_labels"], kind, batch["kind_labels"])
    assert parts == pytest.approx(means, abs=1e-5) and loss.item() == pytest.approx(sum(means.values()), abs=1e-5)

    nothing = torch.full_like(batch["kind_labels"], -100)
    assert model.compute_loss(simple, nothing, kind, nothing)[1] == {"simple": 0, "kind": 0}
    model.compute_loss(simple, batch["simple_labels"], kind, nothing)[0].backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)
    assert (model.distance_bias.grad is not None and bool(model.distance_bias.grad.any())) == with_distances


def trained(dataset, folder=None, every=1, resume_from=None, **changes):
    model = new_model(dataset, **changes)
    return YamlBertTrainer(model.config, model, dataset, folder, every, resume_from).train(), model


def signal_at(monkeypatch, count):
    update, calls = Updater.update, []

    def counting(*given):
        calls.append(None)
        if len(calls) == count:
            signal.raise_signal(signal.SIGTERM)
        return update(*given)

    monkeypatch.setattr(Updater, "update", counting)


def test_the_trainer_prints_keeps_and_resumes_bit_for_bit(dataset, tmp_path, monkeypatch, capsys):
    losses, model = trained(dataset, tmp_path / "whole", 2, num_epochs=5)
    printed = capsys.readouterr()
    assert f"Model parameters: {sum(w.numel() for w in model.parameters()):,}\nDevice: cpu" in printed.out
    assert printed.out.count("Epoch") == len(losses) == 5 and f"Epoch 5/5: loss {losses[4]:.4f}" in printed.out
    assert "simple" in printed.err and "kind" in printed.err and losses[4] < 0.7 * losses[0]
    assert sorted(path.name for path in (tmp_path / "whole").glob("epoch*")) == [f"epoch_000{n}.pt" for n in (2, 4, 5)]
    assert {row["learning_rate"] for row in untimed(tmp_path / "whole")} == {0.01}
    stored = load(tmp_path / "whole/epoch_0005.pt")
    assert (stored["tree_pos_variant"], stored["vocabularies"]["keys"]) == ("full", dataset.vocabularies.keys)

    signal_at(monkeypatch, 5)
    assert trained(dataset, tmp_path / "broken", num_epochs=3)[0] == losses[:1]
    assert (
        trained(dataset, tmp_path / "broken", 1, tmp_path / "broken/last.pt", num_epochs=3, num_workers=2)[0]
        == losses[:3]
    )
    again, resumed = trained(dataset, tmp_path / "other", 1, tmp_path / "broken/epoch_0002.pt", num_epochs=5)
    assert again == losses and untimed(tmp_path / "other") == untimed(tmp_path / "whole")
    for other in (resumed, load_yaml_model(tmp_path / "other")):
        assert plain(dict(other.state_dict())) == plain(dict(model.state_dict()))

    before, source = snapshot(tmp_path), tmp_path / "whole/last.pt"
    with pytest.raises(InputError, match="another run's checkpoints"):
        trained(dataset, tmp_path / "whole")
    with pytest.raises(InputError, match="another run's checkpoints"):
        trained(dataset, tmp_path / "other", resume_from=source, num_epochs=5)
    with pytest.raises(InputError, match="tree_pos_variant = 'full', not 'no_depth'"):
        trained(dataset, resume_from=source, tree_pos_variant="no_depth")
    with pytest.raises(InputError, match="made with documents = "):
        trained(YamlDataset(dataset.documents[1:], dataset.vocabularies), resume_from=source)
    assert snapshot(tmp_path) == before


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = SMALL | {"d_model": 48, "num_layers": 2, "lr": 0.004, "batch_size": 8, "num_epochs": 120, "dropout": 0}
    train_yaml(SAMPLES, out := tmp_path_factory.mktemp("run"), validation_inputs=SAMPLES / "orchard.yaml", **options)
    return out


@torch.no_grad()
def test_the_accuracy_is_that_of_masking_each_key_alone(run):
    report, model, ranks = json.loads((run / "report.json").read_text()), load_yaml_model(run), []
    for document in (held_out := read_manifests(SAMPLES / "orchard.yaml").documents):
        for place, node in ((n, node) for n, node in enumerate(document.nodes) if node.is_key):
            batch = collate_fn([plain_view(document.nodes, model.vocabularies)])
            batch["token_ids"][0, place] = MASK
            parent = ["", *(step for step in node.path if isinstance(step, str))][-2]
            of_kind = node.depth == 1 and parent != "metadata"
            logits = model(*map(batch.get, INPUTS), batch["tree_distances"])[of_kind][0, place]
            targets, context = (
                (model.vocabularies.kind, (document.kind, parent))
                if of_kind
                else (model.vocabularies.simple, (parent,))
            )
            keys = [targets[n][-1] for n in logits.argsort(descending=True) if targets[n][:-1] == context]
            ranks.append(keys.index(node.text) if node.text in keys else 99)
    assert [report["top1"], report["top5"]] == [sum(rank < k for rank in ranks) / len(ranks) for k in (1, 5)]
    assert (report["validation_keys"], report["unknown_targets"]) == (len(ranks), ranks.count(99)) and 99 in ranks
    assert report["top1"] > report["baseline_top1"] > 0.5 and report["repeats"] == 3  # renamed
    assert report["train_documents"] == len(read_manifests(SAMPLES).documents) - len(held_out) - 3
    assert pl.read_csv(run / "kinds.csv")["keys"].sum() == len(ranks) and "matches" in verify_run(run)


def test_the_planted_faults_are_found_only_by_a_trained_model(run, dataset):
    measured = json.loads((run / "report.json").read_text())["suggestions"]
    untrained = measure_suggestions(new_model(dataset), read_manifests(SAMPLES / "orchard.yaml").documents)
    assert measured["deleted"]["top1"] > 0.5 > untrained["deleted"]["top1"]


def test_suggest_names_the_samples_faults_and_follows_an_edit(run, tmp_path):
    path = shutil.copy(sample_path("faulty.yaml"), tmp_path / "=mine.yaml")
    loose = {"missing_above": 0, "improbable_below": 0.01}  # for a model of 30 documents
    report = suggest(run, [path], tmp_path / "out", **loose)
    first = {row["kind"]: (row["line"], row["path"]) for row in reversed(report["missing"])}
    assert first["Deployment"] == (8, "spec.selector")
    assert (35, "spec.ports[0].port") in [(row["line"], row["path"]) for row in report["missing"]]
    assert {row["line"]: row["hint"] for row in report["improbable"] if row["hint"]} == {
        18: "Did you mean containerPort?",
        23: "It may belong under spec.template.spec.containers[0].resources.",
    }
    chances = pl.read_csv(tmp_path / "out/missing.csv")["probability"].to_list()
    assert chances == [row["probability"] for row in report["missing"]] == sorted(chances, reverse=True)
    assert json.loads((tmp_path / "out/suggestions.json").read_text())["missing"] == report["missing"]
    assert report["measured"] and suggest(run, [path], tmp_path / "out", **loose) == report

    path.write_text(
        path.read_text().replace("- targetPort", "- port: 80\n    targetPort") + "---\nkind: Zebra\n---\na: ["
    )
    report = suggest(run / "checkpoints/epoch_0100.pt", path, tmp_path / "out")
    assert "port" not in [row["key"] for row in report["missing"]] and report["measured"] is None
    assert (
        report["unknown_kinds"] == ["Zebra"]
        and len(report["skipped"]) == 1
        and "matches" in verify_run(tmp_path / "out")
    )


def test_an_emptied_mapping_and_a_forgotten_separator(run, tmp_path):
    service = "apiVersion: v1\nkind: Service\nmetadata:\n  name: a\n"
    (tmp_path / "mine.yaml").write_text(f"apiVersion: v1\nkind: Namespace\nmetadata:\n---\n{service}{service}")
    report = suggest(run, tmp_path / "mine.yaml", tmp_path / "out")
    assert (3, "metadata.name") in [(row["line"], row["path"]) for row in report["missing"]]
    assert [row["line"] for row in report["improbable"] if "has this key too" in row["hint"]] == [9, 10, 11]


def test_nothing_present_or_managed_is_suggested_even_across_windows(tmp_path):
    exported = (
        "kind: Pod\nmetadata: {name: a, uid: b}\nspec: {a: 1, b: 2, c: 3, d: 4, e: 5, f: 6}\nstatus: {phase: c, ip: d}"
    )
    (tmp_path / "train.yaml").write_text(exported)
    report = train_yaml(tmp_path / "train.yaml", tmp_path / "run", **SMALL, num_epochs=1, max_length=8)
    assert report["windowed_documents"] == 1 and report["top1"] is None
    (tmp_path / "mine.yaml").write_text(exported.replace(", uid: b", "").replace(", ip: d", "").replace("c: 3, ", ""))
    report = suggest(tmp_path / "run", tmp_path / "mine.yaml", tmp_path / "out", missing_above=0, improbable_below=1)
    assert [row["path"] for row in report["missing"]] == ["apiVersion", "spec.c"]
    assert not [row for row in report["improbable"] if "status" in row["path"]]


def test_the_pipeline_resumes_extends_and_refuses(tmp_path, monkeypatch):
    whole = train_yaml(out=tmp_path / "whole", **SMALL, num_epochs=4)
    moved, out = shutil.copytree(SAMPLES, tmp_path / "moved"), tmp_path / "broken"
    signal_at(monkeypatch, 4)
    assert train_yaml(out=out, **SMALL, num_epochs=2)["status"] == "interrupted"
    for epochs in (2, 4):
        report = train_yaml(moved, out, **SMALL, num_epochs=epochs, num_workers=1)
    assert plain(load(out / "last.pt")["model"]) == plain(load(tmp_path / "whole/last.pt")["model"])
    assert [report[name] == whole[name] for name in ("top1", "epoch_losses", "suggestions")] == [True] * 3
    monkeypatch.setattr(training, "_train", lambda *given: pytest.fail("a finished run was trained again"))
    assert train_yaml(moved, out, **SMALL, num_epochs=4) == report
    monkeypatch.undo()
    (moved / "more.yaml").write_text("kind: Zebra")
    for message, change in {"inputs": {"inputs": moved}, "lr": {"lr": 0.5}, "epochs": {"num_epochs": 3}}.items():
        with pytest.raises(InputError, match=f"made with .*{message} = "):
            train_yaml(out=out, **SMALL | {"num_epochs": 4} | change)
    with pytest.raises(InputError, match="No document is left"):
        train_yaml(moved, tmp_path / "new", validation_inputs=moved)
    with pytest.raises(InputError, match="is not a file"):
        suggest(moved, moved, tmp_path / "found")


@pytest.mark.slow
def test_both_commands_run_with_no_parameters(tmp_path):
    for name, words in (("train_yaml", "count table"), ("suggest", "Did you mean containerPort?")):
        done = workbench("run", name, cwd=tmp_path)
        assert done.returncode == 0 and words in (tmp_path / f"reports/{name}/report.html").read_text(), done.stderr


def test_a_version_1_model_gives_the_same_suggestions(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/yamlbert_v1", tmp_path / "v1")
    assert "matches" in verify_run(folder / "run") and "matches" in verify_run(folder / "found")
    stored = json.loads((folder / "found/suggestions.json").read_text())
    report = suggest(folder / "run", folder / "mine.yaml", tmp_path / "out", missing_above=0, improbable_below=1)
    for name, rows in stored.items():
        old, new = ({(row["line"], row["path"]): row["probability"] for row in side} for side in (rows, report[name]))
        new.pop((1, "apiVersion"), None)  # which is certain
        guessed = {(row["line"], row["path"]) for row in report[name] if not row["certain"]}
        assert guessed and guessed <= old.keys() and new == pytest.approx({key: old[key] for key in new}, abs=1e-5)
