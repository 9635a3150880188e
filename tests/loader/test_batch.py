import itertools

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from corpora import EOS, jsonl, make_texts, write
from shardmill.loader import ShardLoader

IN_ORDER = {"shuffle": False, "drop_last": False}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="the GPU path needs CUDA")


@pytest.fixture
def dataset(stages, tmp_path, out):
    """Two rows of 8: `ab$ cdefg` and `h$ i$` with padding, where $ is EOS."""
    stages.run(write(tmp_path / "a.jsonl", jsonl(["ab", "cdefgh", "i"])), out, max_seq_len=8, shuffle=False)
    return out


def as_lists(batch):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


def test_isolated_documents_have_positions_lengths_and_no_label_at_their_start(dataset):
    (batch,) = ShardLoader(dataset, 2, isolate_documents=True, **IN_ORDER)
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert as_lists(batch) == {
        "input_ids": [[*b"ab", EOS, *b"cdefg"], [*b"h", EOS, *b"i", *[EOS] * 5]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 0, 1, 0, 1, 2, 3]],
        "labels": [[-100, *b"b", EOS, -100, *b"defg"], [-100, EOS, -100, EOS, *[-100] * 4]],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), [0, 3, 8, 10, 12, 16]),  # noqa: RUF024
        **dict.fromkeys(("max_length_q", "max_length_k"), 5),
        "use_cache": False,
    }


def test_shifted_targets_are_the_next_tokens_within_a_segment(dataset):
    (plain,) = ShardLoader(dataset, 2, shift=True, **IN_ORDER)
    assert as_lists(plain) == {
        "input_ids": [[*b"ab", EOS, *b"cdef"], [*b"h", EOS, *b"i", *[EOS] * 4]],
        "attention_mask": [[1] * 7, [1, 1, 1, 1, 0, 0, 0]],
        "targets": [[*b"b", EOS, *b"cdefg"], [EOS, *b"i", EOS, *[-100] * 4]],
    }
    (isolated,) = ShardLoader(dataset, 2, shift=True, isolate_documents=True, **IN_ORDER)
    assert isolated["targets"][0].tolist() == [*b"b", EOS, -100, *b"defg"]
    assert isolated["cu_seq_lens_q"].tolist() == [0, 3, 7, 9, 11, 14]


SIZES = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("model", "config"), [(GPT2LMHeadModel, GPT2Config), (LlamaForCausalLM, LlamaConfig)]
)
def test_changing_a_document_leaves_its_neighbours_logits_alone(dataset, model, config, attention):
    model = model(config(**SIZES, attn_implementation=attention)).eval()

    def neighbour_moves(**options):
        (batch,) = ShardLoader(dataset, 2, **options, **IN_ORDER)
        before = model(**batch).logits[0, 3:]
        batch["input_ids"][0, 0] += 1
        return not torch.equal(model(**batch).logits[0, 3:], before)

    assert neighbour_moves()
    assert not neighbour_moves(isolate_documents=True)


def test_a_batch_can_be_made_on_another_device(dataset):
    (batch,) = ShardLoader(dataset, 2, device="meta", isolate_documents=True, **IN_ORDER)
    assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {"meta"}


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"isolate_documents": True, "shift": True, "num_workers": 2}])
def test_gpu_batches_equal_cpu_batches_while_the_gpu_is_busy(stages, tmp_path, out, options):
    stages.run(write(tmp_path / "a.jsonl", jsonl(make_texts(500))), out, num_shards=4)
    busy, held = torch.rand(4096, 4096, device="cuda"), []
    for batch in ShardLoader(out, 8, device="cuda", drop_last=False, **options):
        busy @ busy
        assert batch["input_ids"].is_cuda
        held.append(
            {name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()}
        )
    assert list(map(as_lists, held)) == list(map(as_lists, ShardLoader(out, 8, drop_last=False, **options)))


@needs_cuda
def test_the_batch_that_waits_on_the_gpu_is_not_counted(make_dataset):
    loader = ShardLoader(make_dataset(40, 2), 4, device="cuda")
    list(itertools.islice(loader, 3))
    assert loader.state_dict()["position"] == 12


@needs_cuda
def test_pin_memory_pins_cpu_batches(dataset):
    assert next(iter(ShardLoader(dataset, 2, pin_memory=True)))["input_ids"].is_pinned()
