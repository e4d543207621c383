import gc
import os
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import settings

from analysis_lib.models.tiny import tiny_model, tiny_tokenizer
from analysis_lib.routing.capture import capture

gc.set_threshold(50_000)
settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker, and each command that it starts, has one core
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each full collection would otherwise walk the million objects that torch and transformers are made of."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model():
    return tiny_model("granitemoe")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def captured(tmp_path_factory, model_dir):
    """The tiny model's capture of the samples. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("captured")
    capture(model_dir, out=folder, shard_size=10, device="cpu")
    return folder


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("WORKBENCH_DATA"):
        pytest.skip("WORKBENCH_DATA does not name the folder of public data")
    return Path(os.environ["WORKBENCH_DATA"])


@pytest.fixture
def heavy(monkeypatch):
    """Every model seems to weigh a terabyte. Gives the number of each layer that is read, and how many were held."""
    from analysis_lib.models.weights.meta_model import HollowModel

    reads, start, fill = [], HollowModel.__init__, HollowModel.fill

    def weighed(self, *arguments):
        start(self, *arguments)
        self.whole_bytes = 10**12

    def counted(self, number, *more):
        fill(self, number, *more)
        reads.append((number, sum(not next(layer.parameters()).isnan().any() for layer in self.layers)))

    monkeypatch.setattr(HollowModel, "__init__", weighed)
    monkeypatch.setattr(HollowModel, "fill", counted)
    return reads
