import pytest
from pydantic import ValidationError

from shardmill.schemas import ConfigError, DataConfig


def test_a_config_is_valid_before_it_has_a_source():
    config = DataConfig(max_seq_len=2048, tokenizer_type="hf", tokenizer_path="gpt2")
    assert (config.data_source, config.packing, config.seed) == (None, "concat", 0)


@pytest.mark.parametrize(
    ("wrong", "right"), [("max_seq_length", "max_seq_len"), ("out", "output_dir"), ("Seed", "seed")]
)
def test_a_misspelt_field_suggests_the_right_one(wrong, right):
    with pytest.raises(ValidationError, match=f"did you mean '{right}'"):
        DataConfig(**{wrong: 1})


def test_an_assignment_is_checked_too():
    with pytest.raises(ValidationError, match="greater than 0"):
        DataConfig().max_seq_len = 0


@pytest.mark.parametrize(
    ("text", "size"), [("128MB", 128_000_000), ("1.5 GiB", 3 * 2**29), ("64k", 64_000), ("4096", 4096)]
)
def test_sizes_read_as_people_write_them(text, size):
    assert DataConfig(shard_size=text).shard_size == size


@pytest.mark.parametrize(
    ("text", "count"), [("10B", 10**10), ("1e9", 10**9), ("1.5M", 1_500_000), (1e9, 10**9)]
)
def test_counts_read_as_people_write_them(text, count):
    assert DataConfig(max_tokens=text).max_tokens == count


@pytest.mark.parametrize("values", [{"max_tokens": "10GB"}, {"max_samples": "1.5"}, {"encoding": "zlib"}])
def test_values_that_mean_nothing_are_refused(values):
    with pytest.raises(ValidationError, match="write"):
        DataConfig(**values)


def test_two_ways_to_size_shards_are_refused():
    with pytest.raises(ValidationError, match="give one of them"):
        DataConfig(num_shards=4, shard_size="1MB")


@pytest.mark.parametrize(
    "text", ["seed: 7\n", "model: {layers: 2}\ndata:\n  seed: 7\n", "\ufeffseed: 7\r\n\r\n"]
)
def test_yaml_is_read_alone_or_as_a_section(tmp_path, text):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    assert DataConfig.from_yaml(tmp_path / "c.yaml") == DataConfig(seed=7)


@pytest.mark.parametrize(
    ("text", "cause"), [("- a\n", "must hold lines"), ("a: [", "cannot read"), ("sed: 1", "mean 'seed'")]
)
def test_bad_yaml_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause) as caught:
        DataConfig.from_yaml(tmp_path / "c.yaml")
    assert "c.yaml" in str(caught.value)
