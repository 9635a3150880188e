import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from corpora import EOS, jsonl, write
from shardmill.loader import ShardLoader

IN_ORDER = {"shuffle": False, "drop_last": False}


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
