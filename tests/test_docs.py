import re
from types import SimpleNamespace

import pytest
import torch

from corpora import ROOT
from shardmill.schemas import DataConfig

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


def model(input_ids, attention_mask, labels):
    assert input_ids.shape == attention_mask.shape == labels.shape
    return SimpleNamespace(loss=torch.zeros((), requires_grad=True))


@pytest.mark.parametrize("code", blocks("python"))
def test_the_python_examples_run(code, make_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/demo").symlink_to(make_dataset(40, 4))
    exec(code, {"model": model})


@pytest.mark.parametrize("text", blocks("yaml"))
def test_the_yaml_examples_load(text, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    assert DataConfig.from_yaml(tmp_path / "c.yaml") != DataConfig()


def test_every_setting_is_documented():
    page = (ROOT / "docs/building.md").read_text()
    assert [field for field in DataConfig.model_fields if f"`{field}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
