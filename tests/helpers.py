"""Small things that several test files share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from analysis_lib.core.files import sample_path

ROOT = Path(__file__).parents[1]
WORKBENCH = Path(sys.executable).with_name("workbench")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def samples(count=24):
    return read_jsonl(sample_path("chains.jsonl"))[:count]


def snapshot(folder, pattern="*"):
    """The bytes of every file under `folder`, less the lock, the ledger and the log."""
    paths = (
        path
        for path in folder.rglob(pattern)
        if path.is_file() and path.name not in (".lock", ".workbench-saved", "run.log")
    )
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def workbench(*arguments, **options):
    return subprocess.run([WORKBENCH, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@torch.no_grad()
def granite_routing(model, ids):
    """Ids and gates, (token, layer, slot), from the router logits of a plain forward pass. Uses no hook of ours."""
    logits = model(torch.tensor([ids]), output_router_logits=True).router_logits
    best = torch.stack(logits, dim=1).topk(model.config.num_experts_per_tok)
    return best.indices, best.values.softmax(dim=-1)


def assert_routed_as(record, model, ids, prompt=()):
    expected_ids, expected_gates = granite_routing(model, [*prompt, *ids])
    assert record.token_ids.tolist() == list(ids)
    assert record.topk_ids.tolist() == expected_ids[len(prompt) :].tolist()
    torch.testing.assert_close(record.topk_gates.float(), expected_gates[len(prompt) :], atol=1e-3, rtol=0)
