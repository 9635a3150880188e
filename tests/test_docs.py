import json
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
import typer

from chats import make_chats, write_records
from corpora import ROOT, run_cli, write
from shardmill.loader import ShardLoader
from shardmill.loader.recipe.recipe import Recipe
from shardmill.pipelines.cli.app import app
from shardmill.schemas import DataConfig

# tests/test_guides.py runs the other guides, each from start to finish.
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "docs/guides/beam.md"]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


def commands():
    lines = (line for block in blocks("sh") for line in block.values[0].replace("\\\n", "").splitlines())
    return [line for line in lines if line.startswith("shardmill ")]


def model(input_ids, attention_mask, labels):
    assert input_ids.shape == attention_mask.shape == labels.shape
    return SimpleNamespace(loss=torch.zeros((), requires_grad=True))


@pytest.mark.parametrize("code", blocks("python"))
def test_the_python_examples_run(code, make_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    for number, name in enumerate(("demo", "web", "code")):
        if f"out/{name}" in code:
            (tmp_path / "out" / name).symlink_to(make_dataset(40, 4, 1000 * number))
    exec(code, {"model": model})


@pytest.mark.parametrize("line", commands())
def test_the_commands_name_only_flags_that_exist(line):
    command = typer.main.get_command(app).commands[line.split()[1]]
    known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"--[\w-]+", line.partition("-- ")[0])) <= known


@pytest.mark.integration
# The rest are patterns, name somebody's bucket, repository or corpus, or are run by test_guides.py.
@pytest.mark.parametrize("line", [line for line in commands() if not re.search("DIR|://|edu|jan", line)])
def test_the_local_commands_run(line, make_dataset, tmp_path):
    write_records(tmp_path / "chats.jsonl", make_chats(2))
    write(tmp_path / "articles.csv", b"title,body\nShards,Files of rows.\n")
    (tmp_path / "out").mkdir()
    data = {tmp_path / "out/web": 3, tmp_path / "out/code": 1}
    for path, first in zip(data, (0, 1000), strict=True):
        path.symlink_to(make_dataset(300, 4, first))
    write(tmp_path / "mix.yaml", b"data: [out/web, out/code]")
    loader = ShardLoader(data, 8, rank=0, world_size=16)
    loader.skip(1000)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    done = run_cli(*shlex.split(line)[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("text", blocks("yaml"))
def test_the_yaml_examples_load(text, tmp_path):
    file = write(tmp_path / "c.yaml", text.encode())
    if text.startswith("# mix.yaml"):
        assert Recipe.of(file).repeats
    else:
        assert DataConfig.from_yaml(file) != DataConfig()


def test_every_setting_is_documented():
    page = (ROOT / "docs/building.md").read_text()
    assert [field for field in DataConfig.model_fields if f"`{field}`" not in page] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
