"""What only a GPU can show. `make gpu` runs these without conftest.py, so they use none of its fixtures."""

import itertools
import os

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from random_shards import write_random_shards
from shardmill.loader import ShardLoader, ShardStream
from shardmill.loader.trainers.isolation import mixes_documents

DEVICE = torch.device(os.environ.get("SHARDMILL_TEST_DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="the GPU path needs CUDA")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_random_shards(tmp_path_factory.mktemp("random"), 4, 101, 512, 60_000)


@pytest.mark.parametrize("own_stream", [False, True] if ON_GPU else [False])
@pytest.mark.parametrize(
    ("num_workers", "options"),
    [
        (0, {}),
        (2, {"isolate_documents": True, "shift": True}),
        (0, {"isolate_documents": True, "flatten": True, "seq_len": 256, "with_ids": True}),
    ],
)
def test_batches_arrive_unchanged_while_the_device_is_busy(dataset, num_workers, options, own_stream):
    """The host lets go of each batch long before the GPU reads it, so memory reused too soon shows."""
    options = options | {"drop_last": False, "lanes": 2}
    loader, held = ShardLoader(dataset, 8, device=DEVICE, num_workers=num_workers, **options), []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        busy = torch.rand((4096, 4096) if ON_GPU else (4, 4), device=DEVICE)
        for batch in loader:
            busy @ busy
            held.append({name: value.clone() for name, value in batch.items() if torch.is_tensor(value)})
        for batch, arrays in zip(held, ShardStream(dataset, 8, **options), strict=True):
            assert set(batch) == {name for name, value in arrays.items() if isinstance(value, np.ndarray)}
            for name, tensor in batch.items():
                assert tensor.device.type == DEVICE.type
                np.testing.assert_array_equal(tensor.cpu().numpy(), arrays[name], strict=True)


def test_the_batch_that_waits_on_the_device_is_not_counted(dataset):
    loader = ShardLoader(dataset, 4, device=DEVICE)
    list(itertools.islice(loader, 3))
    assert loader.state_dict()["position"] == 12
    (fourth,) = itertools.islice(ShardStream(dataset, 4), 3, 4)
    assert next(iter(loader))["input_ids"].tolist() == fourth["input_ids"].tolist()


@pytest.mark.skipif(not ON_GPU, reason="pinning needs CUDA")
def test_pin_memory_pins_cpu_batches(dataset):
    assert next(iter(ShardLoader(dataset, 2, pin_memory=True)))["input_ids"].is_pinned()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "mixes"), [("llama", False), ("mixtral", False), ("mpt", True)])
def test_the_isolation_probe_tells_mixing_from_the_devices_rounding(dataset, kind, mixes, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=256, num_hidden_layers=2, **sizes)
    model = AutoModelForCausalLM.from_config(config).to(DEVICE, dtype)
    collator = ShardStream(dataset, 2, isolate_documents=True).collator
    assert mixes_documents(model, collator, 256, DEVICE) == mixes
