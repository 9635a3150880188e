import json
import os
import pty
import re
import subprocess
import sys
import textwrap
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from corpora import SHARDMILL, jsonl, read_texts, run_cli, write
from shardmill.pipelines.cli.app import app
from shardmill.pipelines.cli.flags import config_options, make_config
from shardmill.schemas import ConfigError, DataConfig


@pytest.mark.usefixtures("stages")  # The first build with a tokenizer prints more, and that has made it.
def test_the_summary_ends_in_python_that_loads_the_result(source, out):
    done = run_cli("build", source, "--out", out, "--tokenizer", "bytes", "--max-seq-len", "32")
    assert done.returncode == 0
    assert "200 documents" in done.stdout
    assert [line.split()[0] for line in done.stderr.splitlines()][:2] == ["Reading", "Engine:"]
    assert {line.split()[0] for line in done.stderr.splitlines()[2:]} == {"Tokenizing:", "Writing:"}
    names = {}
    exec(textwrap.dedent("\n".join(done.stdout.splitlines()[-2:])), names)
    assert next(iter(names["loader"]))["input_ids"].shape == (8, 32)


def test_a_file_and_the_flags_are_judged_together_and_an_error_names_its_place(tmp_path):
    file = write(tmp_path / "c.yaml", b"train_on: last\nseed: 1\nbeam_options: [--a]\n")
    config = make_config([], str(file), {"chat": True}, ["--b"])
    assert (config.train_on, config.packing, config.beam_options) == ("last", "best-fit", ["--a", "--b"])
    with pytest.raises(ConfigError, match=r"^--seed: "):
        make_config([], str(file), {"chat": True, "seed": "x"}, [])
    with pytest.raises(ConfigError, match=r"c\.yaml: seed: "):
        make_config([], str(write(file, b"seed: x")), {}, [])


def test_a_terminal_gets_live_progress_and_stdout_only_json(source, texts, tmp_path, out):
    config = write(tmp_path / "c.yaml", f"data_files: {source}\ntokenizer_type: bytes\nseed: 1\n".encode())
    ours, theirs = pty.openpty()
    command = [SHARDMILL, "build", "--config", config, "--out", out, "--seed", "2", "--no-shuffle", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                screen += os.read(ours, 4096)
        result = json.load(process.stdout)
    os.close(ours)
    assert b"\x1b[2K" in screen
    assert b"rows" in screen
    assert (result["settings"]["seed"], result["settings"]["shuffle"]) == (2, False)
    assert read_texts(out) == texts


def test_bad_input_gets_a_message_that_cannot_act_on_the_terminal(tmp_path, out):
    source = write(tmp_path / "\x1b[31m[bold].jsonl", jsonl(["a"]) + b"\x1b]0;title\x07\n")
    done = run_cli("build", source, "--out", out, "--tokenizer", "bytes")
    assert (done.returncode, done.stdout) == (1, "")
    assert r"\x1b[31m[bold].jsonl, line 2" in done.stderr
    assert "\x1b" not in done.stderr
    assert "Traceback" not in done.stderr
    assert not out.exists()


def test_a_bad_value_is_reported_under_its_flag():
    done = run_cli("build", "demo", "--out", "x", "--max-seq-len", "long")
    assert done.returncode == 1
    assert done.stderr.startswith("error: --max-seq-len: ")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", SHARDMILL, "build", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"apache_beam", "transformers", "torch"}


def test_every_setting_but_the_source_has_a_flag():
    without = DataConfig.model_fields.keys() - {option.name for option in config_options()}
    assert without == {"dataset_name", "source_options", "data_files", "tokenizer_type", "beam_options"}


def test_a_flag_wins_over_a_field_that_contradicts_it(tmp_path):
    file = write(tmp_path / "c.yaml", b"shard_size: 1MB\ntokenizer_type: bytes\n")
    config = make_config(["a.txt"], str(file), {"num_shards": "4", "tokenizer_path": "gpt2"}, [])
    assert config == DataConfig(data_source="local", data_files="a.txt", num_shards=4, tokenizer_path="gpt2")


def test_presets_are_listed_with_their_sizes():
    assert ["redpajama/arxiv", "~88", "GB"] in [
        line.split()[:3] for line in run_cli("presets").stdout.splitlines()
    ]
    assert json.loads(run_cli("presets", "--json").stdout)[0]["dataset_name"] == "allenai/c4"


@pytest.mark.parametrize("name", ["build", "verify", "inspect", "trace", "report", "export", "upload"])
def test_help_has_examples_and_none_of_pythons_notation(name):
    text = CliRunner().invoke(app, [name, "--help"]).stdout
    assert f"Examples:\n  shardmill {name} " in text
    assert not re.search(r"<(bool|str|int|list)|\(\d+\)|\d{10}|Default: None", text)
    if name == "build":
        assert re.findall(r"^  (--[\w-]+)", text, re.M)[:2] == ["--out", "--tokenizer"]


def test_the_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"shardmill {version('shardmill')}\n"
