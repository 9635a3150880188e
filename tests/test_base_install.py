"""The wheel without extras, beside transformers 4.57 and the oldest packages that it accepts."""

import json
import os
import subprocess
import sys

import pytest

from corpora import snapshot
from old_packages import floors, requirements
from shardmill.loader import ShardLoader

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(90, 4, val_size=8)


@pytest.fixture
def run(old_environment, tmp_path):
    """`run(*words)` is what the old environment's Python prints."""

    def run(*words, python=old_environment / "bin/python", **variables):
        # The packages were installed without bytecode, and several tests import them.
        environment = os.environ | variables
        return subprocess.check_output([python, *map(str, words)], cwd=tmp_path, env=environment, text=True)

    return run


def test_installing_upgrades_nothing(old_environment):
    versions = json.loads((old_environment / "versions.json").read_text())
    assert versions["before"].items() < versions["after"].items()
    assert versions["after"]["transformers"].startswith("4.57.")
    if sys.version_info < (3, 12):
        assert floors().items() <= versions["after"].items()
        assert versions["after"].keys() - versions["before"].keys() == {"shardmill"}
        assert versions["after"]["numpy"].startswith("1.26.")


def test_the_pyarrow_that_pip_would_choose_works_with_the_oldest_numpy(run, dataset, tmp_path):
    """For an environment that has no pyarrow yet."""
    install = [
        "install",
        "--no-deps",
        "--no-compile",
        "--target=newest",
        f"pyarrow{requirements()['pyarrow']}",
    ]
    run("-m", "pip", *install, python=sys.executable)
    code = (
        "import sys, pyarrow; from shardmill.loader import ShardReader; "
        "print(pyarrow.__file__, bytes(ShardReader(sys.argv[1])[0]['input_ids'][:3].tolist()))"
    )
    assert run("-c", code, dataset, PYTHONPATH="newest") == f"{tmp_path}/newest/pyarrow/__init__.py b'row'\n"


_TRAIN = """
import json, sys
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
from shardmill.loader import ShardLoader, ShardTrainer

def train(checkpoint):
    model, seen = GPT2LMHeadModel(GPT2Config(vocab_size=260, n_embd=8, n_layer=1, n_head=1)), []
    model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch["input_ids"]), with_kwargs=True)
    settings = TrainingArguments(
        "run", max_steps=6, save_steps=4, logging_steps=1, learning_rate=0.05, use_cpu=True, report_to=[]
    )
    trainer = ShardTrainer(model, settings, train_dataset=ShardLoader(sys.argv[1], 4, num_workers=1))
    trainer.train(checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [ids.tolist() for ids in seen], losses

print(json.dumps([train(None), train("run/checkpoint-4")]))
"""


def test_shard_trainer_trains_and_resumes(run, dataset):
    (seen, losses), (resumed, _) = json.loads(run("-c", _TRAIN, dataset).splitlines()[-1])
    expected = [batch["input_ids"].tolist() for batch in ShardLoader(dataset, 4)]
    assert seen == expected[:6]
    assert resumed == expected[4:6]
    assert losses[-1] < losses[0] - 0.5


_READ = """
import itertools, json, sys
from shardmill.loader import ShardStream

_, first, second, cache = sys.argv
weights, schedule = {first: 3, second: 1}, {600: {first: 1, second: 2}}
printed = []
for data, options in [
    (first, {"seed": 2**63 + 5, "buffer_size": 8, "rank": 1, "world_size": 3}),
    (first, {"split": "validation", "shift": True}),
    (second, {"seq_len": 8, "isolate_documents": True, "flatten": True}),
    (weights, {"weight_schedule": schedule, "with_ids": True, "rank": 2, "world_size": 3}),
]:
    state = None
    for _ in range(2):
        stream = ShardStream(data, 2, cache_dir=cache, **options)
        if state:
            stream.load_state_dict(state)
        for batch in itertools.islice(stream, 10):
            printed.append({name: f"{getattr(value, 'dtype', '')} {value}" for name, value in batch.items()})
        printed.append(state := json.loads(json.dumps(stream.state_dict())))
print(json.dumps(printed))
"""


def test_batches_and_states_are_those_of_new_packages(run, dataset, make_dataset, site, tmp_path):
    """One source is on the Hub. The other goes through fsspec, as S3 and GCS do."""
    site.repos["me/shards"] = snapshot(dataset)
    words = ["-c", _READ, "hf://datasets/me/shards", f"file://{make_dataset(50, 2, 1000)}"]
    hub = {"HF_ENDPOINT": site.hub, "HF_TOKEN": "hf_x"}
    old = json.loads(run(*words, tmp_path / "old", **hub))
    assert {request.headers["Authorization"] for request in site.asked("/resolve/")} == {"Bearer hf_x"}
    assert old == json.loads(run(*words, tmp_path / "new", python=sys.executable, **hub))
    assert len(old) > 50


@pytest.mark.parametrize(
    "words",
    [["verify"], ["inspect"], ["inspect", "--row", 3], ["trace", "--step", 2, "--batch-size", 2]],
    ids=str,
)
def test_commands_print_what_they_do_with_new_packages(run, dataset, words):
    command = ["-c", "from shardmill.pipelines.cli import main; main()", *words, dataset]
    assert run(*command) == run(*command, python=sys.executable) != ""


@pytest.mark.parametrize(
    ("words", "phrase"), [([], "verify"), (["build"], "--max-seq-len"), (["trace"], "--step")]
)
def test_help_is_shown(run, old_environment, words, phrase):
    assert phrase in run(old_environment / "bin/shardmill", *words, "--help", COLUMNS="200")
