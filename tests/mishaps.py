"""Runs every pipeline into kills, or into a full disk, and checks that it then finishes as if nothing had happened.

    python tests/mishaps.py kill FOLDER [SEED [PIPELINE ...]]
    unshare --map-root-user --mount python tests/mishaps.py full FOLDER [SEED [PIPELINE ...]]

The second mounts a small disk that only it can see. Every attempt is a process, forked from one that has the imports.
"""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from helpers import samples, write_jsonl
from pipeline_notebooks import declared_pipelines

from analysis_lib.core.manifest import read_manifest
from analysis_lib.discovery.simulation import save_simulation
from analysis_lib.runner.verifying import verify_run

FORK = multiprocessing.get_context("forkserver")
MODEL = {"d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 16, "n_experts": 4}
TRAINING = {"max_steps": 6, "warmup_steps": 1, "checkpoint_every": 2, "eval_every": 3, "keep_every": 4}
TIMED = ("metrics.jsonl", ".pt")  # they hold times; what was learnt shows in the exports and the tables
FULL = 28


def parameters(whole):
    """Small runs, each of which may read the unbroken runs before it."""
    model, chains = whole / "train_gpt/model", write_jsonl(whole / "chains.jsonl", samples(8))
    choice = {"token_ids": [40, 41, 42], "routed_experts": [[[0, 1], [2, 3]]] * 3}
    replies = write_jsonl(whole / "replies.jsonl", [{"prompt_token_ids": [n], "choices": [choice]} for n in range(5)])
    return {
        "tokenize": {},
        "crops": {"token_dir": whole / "tokenize", "epochs": 2, "num_workers": 0},
        "train_gpt": {
            "token_dir": whole / "tokenize",
            "architecture": "tiny_moe",
            "model": MODEL | {"context_length": 1024},
            "training": TRAINING,
        },
        "load_model": {"model": model},
        "capture": {"model": model, "records": chains, "shard_size": 3},
        "generate": {"model": model, "samples": 2, "max_new_tokens": 6},
        "import_routing": {"replies": replies, "model": model, "shard_size": 2},
        "label": {"records": chains, "reference": chains},
        "routing": {"store": whole / "capture", "holdout": 0.3},
        "attribute": {"run": whole / "routing", "target": "likelihood", "max_tokens": 99, "candidates": 2},
        "discover": save_simulation(whole / "simulation", identical=False, problems=40)
        | {"top": 1, "max_new_tokens": 12, "candidates": 1, "target_tokens": "Wait"},
        "steer": {"run": whole / "routing", "top": 1, "controls": 3, "max_tokens": 99, "new_tokens": 2},
        "folds": {},
        "score": {"folds": whole / "folds", "model": model, "resamples": 100},
        "train_yaml": {"d_model": 16, "num_layers": 1, "num_epochs": 2, "checkpoint_every": 1, "num_workers": 0},
        "suggest": {"model": whole / "train_yaml"},
        "study": {"model": MODEL, "steps": 4, "checkpoints": 2, "records": chains, "resamples": 100},
    }


def work(name, given, out, kill_at, changes):
    """Run a pipeline, counting its `changes` to files. At number `kill_at` it is killed, at once or a moment later."""
    os.setsid()

    def watch(event, arguments):
        writes = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and arguments[2] & 3)
        if writes and str(out) in str(arguments[0]):
            changes.value += 1
            if changes.value == kill_at:
                kill = threading.Timer(random.Random(kill_at).uniform(0, 0.003), os.killpg, (0, signal.SIGKILL))
                kill.start() if kill_at % 2 else os.killpg(0, signal.SIGKILL)

    sys.addaudithook(watch)
    try:
        declared_pipelines()[name](**given, out=out)
    except OSError as error:
        traceback.print_exc()
        sys.exit(FULL if error.errno == errno.ENOSPC else 1)


def attempt(name, given, out, kill_at=0):
    changes = FORK.RawValue("i")
    process = FORK.Process(target=work, args=(name, given, out, kill_at, changes))
    process.start()
    process.join(300)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode, changes.value


def outputs(folder):
    manifests = [path.parent for path in folder.rglob("manifest.json") if path.parent.name != "tokens"]
    files = {f"{run.relative_to(folder)}/{n}": h for run in manifests for n, h in read_manifest(run).outputs.items()}
    skipped = (
        (*TIMED, ".safetensors") if folder.name == "generate" else TIMED
    )  # another batch may round a gate otherwise
    return {name: digest for name, digest in files.items() if not name.endswith(skipped)}


def kills(name, given, out, changes, draw):
    for _ in range(3):
        yield attempt(name, given, out, draw.randint(1, changes * 2 // 3))[0], -signal.SIGKILL


def full_disks(name, given, out, size, draw):
    for room in sorted(draw.randrange(size) for _ in range(3)):
        mount(out.parent, f"remount,size={max(room, shutil.disk_usage(out.parent).used, 4096)}")
        yield attempt(name, given, out)[0], FULL
    mount(out.parent, "remount,size=1g")


def mount(folder, options):
    subprocess.run(["mount", "--options-mode=ignore", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


def main(mishap, folder, seed="0", *names):
    modules = [function.__module__ for function in declared_pipelines().values()] + [
        "analysis_lib.routing.engine.capturing",
        "analysis_lib.generation.local",
    ]
    FORK.set_forkserver_preload([*modules, "transformers.models.olmoe.modeling_olmoe", "torch.utils.tensorboard"])
    whole, broken, struck = Path(folder).absolute() / "whole", Path(folder).absolute() / "broken", {}
    for place in (whole, broken):
        place.mkdir(parents=True)
    if mishap == "full":
        mount(broken, "size=1g")
    for name, given in parameters(whole).items():
        status, changes = attempt(name, given, whole / name)
        assert status == 0, f"{name} failed with no mishap"
        size = sum(-(-path.stat().st_size // 4096) * 4096 for path in (whole / name).rglob("*") if path.is_file())
        for round in seed.split(",") if name in (names or [name]) else ():
            draw, out = random.Random(f"{round} {name}"), broken / name
            ends = (
                kills(name, given, out, changes, draw) if mishap == "kill" else full_disks(name, given, out, size, draw)
            )
            for status, expected in ends:
                assert status in (0, expected), f"{name} ended with {status}, with seed {round}"
                struck[name] = struck.get(name, 0) + (status == expected)
            assert attempt(name, given, out)[0] == 0, f"{name} could not be finished, with seed {round}"
            verify_run(out)
            assert (unlike := outputs(out).items() ^ outputs(whole / name).items()) == set(), (name, round, unlike)
            assert (left := [*out.rglob("*.workbench-tmp"), *out.rglob(".tmp*")]) == [], (name, round, left)
            assert (copies := list(out.rglob("*.kept*"))) == [], (name, round, copies)
            shutil.rmtree(out)
    print(json.dumps(struck))


if __name__ == "__main__":
    main(*sys.argv[1:])
