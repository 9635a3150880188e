import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.pipelines.stages.plan.layout import ShardLayout, lay_out
from shardmill.schemas import ConfigError
from shardmill.schemas.settings import Settings

ROW_BYTES = 4096


@pytest.mark.parametrize(
    ("size", "shards"),
    [(4096, 1), (12e6, 8), (63e6, 32), (417e6, 64), (8.2e9, 64), (56e9, 448), (340e9, 2688)],
)
def test_the_default_count_is_one_that_gpu_counts_divide(size, shards):
    assert lay_out(int(size) // ROW_BYTES, ROW_BYTES, Settings()).num_shards == shards


@given(st.integers(1, 10**6), st.integers(1, 10**5))
def test_no_file_exceeds_the_size_asked_for(rows, most_rows):
    layout = lay_out(rows, ROW_BYTES, Settings(shard_size=most_rows * ROW_BYTES))
    assert layout.rows_per_shard <= most_rows
    assert rows % layout.num_shards <= most_rows
    assert layout.rows_per_shard * layout.num_shards + rows % layout.num_shards == rows


def test_more_shards_than_rows_are_refused():
    with pytest.raises(ConfigError, match=r"only 3 rows.*lower --num-shards"):
        lay_out(3, ROW_BYTES, Settings(num_shards=4))


def test_a_shard_past_the_limit_is_refused():
    with pytest.raises(ConfigError, match="the limit is"):
        lay_out(10**6, ROW_BYTES, Settings(num_shards=1))


@pytest.mark.parametrize(
    ("tokens", "max_seq_len"), [(15e12, 4096), (1e12, 32_768), (3e11, 131_072), (1e10, 2**22)]
)
def test_the_default_count_leaves_a_small_tail_at_any_scale(tokens, max_seq_len):
    row_bytes, counts = 4 * max_seq_len, []
    for rows in range(
        int(tokens) // max_seq_len, 2 * int(tokens) // max_seq_len, int(tokens) // max_seq_len // 97
    ):
        layout = lay_out(rows, row_bytes, Settings())
        assert 90e6 < layout.rows_per_shard * row_bytes < 180e6
        assert rows % layout.num_shards * row_bytes < 180e6
        counts.append(layout.num_shards)
    assert sum(count % 64 == 0 for count in counts) > len(counts) * (0.9 if max_seq_len < 2**17 else 0.05)


def test_the_names_of_very_many_shards_sort_in_order():
    names = [path for path, _ in ShardLayout(100_001, 100_001).files("train")]
    assert names == sorted(names)
