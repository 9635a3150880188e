import itertools

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from batches import LAST, MASKED, flatten, on_ranks, steps
from corpora import EOS
from shardmill.loader import ShardLoader
from shardmill.schemas import ConfigError


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(103, 7)


def test_a_batch_is_int64_with_padding_masked_by_length(dataset):
    batch = list(ShardLoader(dataset, 4, shuffle=False, drop_last=False))[-1]
    assert {name: (value.dtype, *value.shape) for name, value in batch.items()} == dict.fromkeys(
        ("input_ids", "attention_mask", "labels"), (torch.int64, 3, 16)
    )
    assert batch["input_ids"][-1].tolist() == [*b"last", *[EOS] * 12]
    assert batch["attention_mask"][-1].tolist() == [1] * 5 + [0] * 11
    assert batch["labels"][-1].tolist() == [*b"last", EOS, *[-100] * 11]


def test_a_hugging_face_models_loss_is_the_next_token_loss(dataset):
    batch = list(ShardLoader(dataset, 4, shuffle=False, drop_last=False))[-1]
    output = GPT2LMHeadModel(GPT2Config(vocab_size=258, n_embd=8, n_layer=1, n_head=1)).eval()(**batch)
    scores = output.logits.log_softmax(-1)
    losses = [
        -scores[row, at, batch["input_ids"][row, at + 1]]
        for row, filled in enumerate((16, 16, 5))
        for at in range(filled - 1)
    ]
    torch.testing.assert_close(output.loss, torch.stack(losses).mean())


@pytest.mark.parametrize(
    ("rows", "shards", "world_size", "num_workers"),
    [(103, 7, 3, 2), (200, 100, 2, 0), (70, 1, 8, 2), (9, 2, 2, 3)],
)
@pytest.mark.parametrize("drop_last", [True, False])
def test_ranks_make_equal_steps_and_no_row_comes_twice(
    make_dataset, rows, shards, world_size, num_workers, drop_last
):
    loaders = on_ranks(
        make_dataset(rows, shards), world_size, 2, num_workers=num_workers, drop_last=drop_last
    )
    delivered = [steps(loader) for loader in loaders]
    assert {len(each) for each in (*delivered, *loaders)} == {len(loaders[0])}
    found = [number for rank in delivered for number in flatten(rank) if number is not MASKED]
    assert len(found) == len(set(found))
    if drop_last:
        assert {len(batch) for rank in delivered for batch in rank} == {2}
        assert rows - len(found) < 2 * world_size * max(1, num_workers)
    else:
        assert sorted(found) == [LAST, *range(rows - 1)]


@pytest.mark.parametrize(("rows", "last_step"), [(13, [1, None, None]), (16, [2, 1, 1])])
def test_a_rank_gets_a_masked_row_only_if_it_would_have_nothing(make_dataset, rows, last_step):
    lasts = [steps(loader)[-1] for loader in on_ranks(make_dataset(rows, 1), 3, 4, drop_last=False)]
    assert [None if batch == [MASKED] else len(batch) for batch in lasts] == last_step


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_do_not_change_a_pinned_order(dataset, context, persistent):
    alone = ShardLoader(dataset, 4, lanes=2)
    helped = ShardLoader(
        dataset, 4, num_workers=2, multiprocessing_context=context, persistent_workers=persistent
    )
    first, second = steps(alone), steps(alone)
    assert first != second
    assert steps(itertools.islice(helped, 3)) + steps(helped) == first
    assert steps(helped) == second


def test_set_epoch_picks_the_order_and_keeps_the_position_in_the_current_one(dataset):
    loader = ShardLoader(dataset, 4)
    first, second = steps(loader), steps(loader)
    loader.set_epoch(1)
    assert steps(itertools.islice(loader, 2)) == second[:2]
    loader.set_epoch(1)
    assert steps(loader) == second[2:]
    loader.set_epoch(0)
    assert steps(itertools.islice(loader, len(loader))) == first
    assert steps(loader) == second


def test_an_overtaken_iterator_fails_instead_of_repeating_rows(dataset):
    loader = ShardLoader(dataset, 4)
    old = iter(loader)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="has moved"):
        next(old)


def test_the_global_generator_neither_matters_nor_moves(dataset):
    torch.manual_seed(1)
    first = steps(ShardLoader(dataset, 4, num_workers=1))
    torch.manual_seed(2)
    before = torch.get_rng_state()
    assert steps(ShardLoader(dataset, 4, num_workers=1)) == first
    assert torch.equal(torch.get_rng_state(), before)


def test_the_rank_comes_from_torchruns_variables(dataset, monkeypatch):
    expected = steps(ShardLoader(dataset, 4, rank=1, world_size=3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ConfigError, match="RANK is not set"):
        iter(ShardLoader(dataset, 4))
    monkeypatch.setenv("RANK", "1")
    assert steps(ShardLoader(dataset, 4)) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 104}, "no steps"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 1}, "together"),
        ({"lanes": 26}, "at most lanes=25"),
        ({"sampler": [1]}, "takes no sampler"),
        ({"in_order": False}, "break the order"),
    ],
)
def test_impossible_arguments_are_refused(dataset, options, cause):
    with pytest.raises(ConfigError, match=cause):
        ShardLoader(dataset, **{"batch_size": 4} | options)
