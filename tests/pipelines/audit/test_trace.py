import itertools
import json
import random

import numpy as np
import pytest

from corpora import jsonl, make_texts, read_rows, write
from shardmill.loader import ShardLoader
from shardmill.schemas import ConfigError, StateError


@pytest.fixture(scope="module")
def datasets(stages, tmp_path_factory):
    """Two, each of two files with records that give no document."""
    folder, found = tmp_path_factory.mktemp("traced"), []
    for number, packing in enumerate(["concat", "best-fit"]):
        for file in range(2):
            texts = [
                text.encode("ascii", "ignore").decode() for text in make_texts(30, 2 * number + file, 12)
            ]
            write(folder / f"{number}/in/{file}.jsonl", jsonl(["", *texts[:9], None, *texts[9:]]))
        stages.run(
            folder / f"{number}/in", folder / f"{number}/out", packing=packing, num_shards=3, val_size=12
        )
        found.append(folder / f"{number}/out")
    return found


def batches(loader, count):
    """As a training loop over epochs takes them."""
    epochs = itertools.chain.from_iterable(iter(loader) for _ in itertools.count())
    return [batch["input_ids"].tolist() for batch in itertools.islice(epochs, count)]


def check(traced, delivered, split="train"):
    """`delivered` is each rank's batch."""
    stored = {path: read_rows(path, split) for path in {each["dataset"] for each in traced}}
    for rank, batch in enumerate(delivered):
        rows = [stored[each["dataset"]][each["row"]] for each in traced if each["rank"] == rank]
        assert [row["input_ids"] for row in rows] == batch or (not rows and len(set(batch[0])) == 1)
    for each in traced:
        assert [segment["doc_id"] for segment in each["segments"]] == stored[each["dataset"]][each["row"]][
            "doc_ids"
        ]
        for segment in each["segments"]:
            with open(f"{each['dataset']}/../in/{segment['file']}") as file:
                text = json.loads(file.readlines()[segment["record"] - 1])["text"]
            assert segment["text"] == text[segment["offset"] : segment["offset"] + segment["length"]]


@pytest.mark.integration
@pytest.mark.parametrize("case", range(8))
def test_a_step_has_the_rows_that_a_loader_delivers(command, datasets, case):
    rng = random.Random(case)
    options = {"batch_size": rng.randint(1, 4), "world_size": rng.randint(1, 3), "seed": rng.randrange(9)}
    options |= [{}, {"num_workers": 2}, {"lanes": 5, "buffer_size": 4}, {"split": "validation"}][case % 4]
    is_mixture = case in (4, 6)
    data = dict(zip(datasets, (1, 2.5), strict=True)) if is_mixture else datasets[case // 4]
    ranks = [batches(ShardLoader(data, rank=rank, **options), 70) for rank in range(options["world_size"])]
    words = [*datasets, "--weight=1", "--weight=2.5"] if is_mixture else [data]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    for step in rng.sample(range(70), 6):
        traced = command("trace", *words, f"--step={step}", "--json").values["rows"]
        check(traced, [each[step] for each in ranks], options.get("split", "train"))


@pytest.mark.parametrize("is_mixture", [False, True])
def test_steps_count_on_from_a_state_on_other_hardware(command, datasets, tmp_path, is_mixture):
    first = ShardLoader(dict.fromkeys(datasets, 1) if is_mixture else datasets[0], 3, lanes=4, seed=5)
    batches(first, 7)
    data, ranks = dict(zip(datasets, (3, 1), strict=True)) if is_mixture else datasets[0], []
    for rank in range(2):
        loader = ShardLoader(data, 2, rank=rank, world_size=2)
        loader.load_state_dict(first.state_dict())
        state = write(tmp_path / "state.json", json.dumps(loader.state_dict()).encode())
        ranks.append(batches(loader, 40))
    words = [*datasets[::-1]] if is_mixture else [data]
    for step in (0, 1, 17, 39):
        traced = command(
            "trace", *words, "--state", state, "--batch-size=2", "--world-size=2", f"--step={step}", "--json"
        )
        check(traced.values["rows"], [each[step] for each in ranks])


@pytest.mark.parametrize("seq_len", [64, 16])
def test_a_later_state_traces_every_step_back_across_changes_of_weights(command, datasets, tmp_path, seq_len):
    one, other = datasets
    options = {"batch_size": 3 * 64 // seq_len, "seq_len": seq_len, "world_size": 2}
    state, ranks = None, [[], []]
    for data in (one, {one: 1, other: 1}, {one: 1, other: 4}, {other: 1}):
        schedule = {64 * 40: {one: 5, other: 1}} if data == {one: 1, other: 1} else None
        for rank, delivered in enumerate(ranks):
            loader = ShardLoader(data, rank=rank, weight_schedule=schedule, **options)
            if state:
                loader.load_state_dict(state, allow_source_change=True)
            delivered += [np.reshape(batch, (3, 64)).tolist() for batch in batches(loader, 5)]
        state = loader.state_dict()
    words = ["--state", write(tmp_path / "state.json", json.dumps(state).encode()), "--json"]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    for step in range(-15, 0):
        traced = command("trace", *datasets, *words, f"--step={step}").values["rows"]
        check(traced, [each[step] for each in ranks])
    with pytest.raises(StateError, match="has since left the mixture"):
        command("trace", other, *words, "--step=-12")
    with pytest.raises(StateError, match="reaches back 15 step"):
        command("trace", *datasets, *words, "--step=-16")


def test_a_lone_datasets_state_traces_back_across_epochs(command, datasets, tmp_path, caplog):
    loader = ShardLoader(datasets[0], 5)
    delivered = batches(loader, 2 * len(loader) + 3)
    words = [datasets[0], "--state", write(tmp_path / "s.json", json.dumps(loader.state_dict()).encode())]
    for step in (-1, -3, -4, -len(delivered)):
        traced = command("trace", *words, "--world-size=1", "--step", step, "--json")
        check(traced.values["rows"], [delivered[step]])
    assert "resumed with another world_size * batch_size" in caplog.text


def test_a_far_step_needs_no_replay(command, datasets):
    loader = ShardLoader(datasets[0], 2)
    loader.skip(10**11)
    check(
        command("trace", datasets[0], "--batch-size=2", f"--step={10**11}", "--json").values["rows"],
        batches(loader, 1),
    )


def test_a_trace_that_would_be_a_guess_is_refused(command, datasets, tmp_path):
    state = write(tmp_path / "s.json", json.dumps(ShardLoader(datasets[0], 2, lanes=2).state_dict()).encode())
    for words, cause in (
        ([datasets[0]], "--batch-size"),
        ([*datasets, "--batch-size=1", "--weight=1"], "a --weight for each"),
        ([datasets[0], "--state", state], "--world-size"),
        ([datasets[0], "--state", state, "--seed=1"], "seed is 0"),
        ([datasets[1], "--state", state, "--world-size=1"], "other data"),
    ):
        with pytest.raises((ConfigError, StateError), match=cause):
            command("trace", "--step=0", *words)
