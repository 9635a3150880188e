"""The guides, typed in order. Only their installing is left out."""

import json
import os
import re
import subprocess
import sys

import pytest

from chats import make_chats, write_records
from corpora import ROOT, jsonl, read_manifest, real_documents, write
from partitions import write_labelled

pytestmark = pytest.mark.integration

INSTALLING = ("python3 -m venv", "source ", "pip install")


def follow(guide, folder):
    """What each block printed. One that starts with a file's name in a comment is saved there."""
    (folder / "examples").symlink_to(ROOT / "examples")
    variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "PET_LOCAL_ADDR": "127.0.0.1"}
    printed = []
    for language, code in re.findall(
        r"```(sh|python|yaml)\n(.*?)```", (ROOT / "docs/guides" / guide).read_text(), re.S
    ):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            (folder / name[1]).write_text(code)
            continue
        lines = (line for line in code.splitlines() if not line.startswith(INSTALLING))
        command = ["bash", "-ec", "\n".join(lines)] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"
        printed.append(done.stdout)
    return printed


def test_a_first_dataset_and_model(tmp_path):
    write(tmp_path / "corpus/pages.jsonl", jsonl(text[:600] for text in real_documents(0, 300)))
    *_, batch, first, resumed = follow("first-dataset.md", tmp_path)
    assert "'labels': (4, 256)" in batch
    assert re.findall(r"step (\d+)", first + resumed) == list(map(str, range(1, 21)))
    assert "validation loss" in resumed


def test_pretraining_by_a_recipe(tmp_path):
    texts = [text[:900] for text in real_documents(1, 420)]
    pages = [{"text": text, "score": number % 5} for number, text in enumerate(texts)]
    write_records(tmp_path / "web/pages.jsonl", pages[:220] * 2)
    write_records(tmp_path / "web-02/pages.jsonl", pages[200:])
    write(tmp_path / "evals/test.jsonl", jsonl([max(texts[3:200:5], key=len)], "question"))
    write(tmp_path / "code/files.jsonl", jsonl((text[:2000] for text in real_documents(2, 100)), "content"))
    _, plan, trained, _, annealed, traced = follow("pretraining.md", tmp_path)
    assert {"contaminated", "duplicate"} <= read_manifest(tmp_path / "out/jan")["counts"]["skipped"].keys()
    assert read_manifest(tmp_path / "out/feb")["counts"]["skipped"]["duplicate"] >= 20
    assert "The whole run from its start, of 39,936 tokens" in plan
    assert "eval_out/jan/web/low_loss" in trained
    assert "The whole run from its start, of 59,904 tokens" in annealed
    assert "eval_out/jan/code/low_loss" in annealed
    assert "eval_out/feb_loss" in annealed
    assert re.findall(r"batch row \d: .*?out/(.+)/train", traced) in (
        ["jan/web/high", "jan/code/low"],
        ["jan/code/low", "jan/web/high"],
    )
    for step, rows in ((78, 156), (117, 234)):
        state = json.loads((tmp_path / f"out/run/checkpoint-{step}/shardmill_loader.json").read_text())
        assert state["position"] == rows


def test_fine_tuning_a_chat_model(tmp_path):
    ordinary = [each for each in make_chats(130) if "<|" not in str(each) and len(each["messages"]) < 6]
    write_records(tmp_path / "chats.jsonl", ordinary)
    write_records(tmp_path / "chats/general.jsonl", ordinary[3:])
    write_records(tmp_path / "chats/identity.jsonl", ordinary[:3])
    *_, answers, _, _, mixed = follow("fine-tuning.md", tmp_path)
    assert "eval_out/mix/general_loss" in mixed
    assert "<|im_end|>" in answers
    assert "<|im_start|>" not in answers
    assert (tmp_path / "out/model/model.safetensors").exists()


def test_partitions_and_a_new_month(tmp_path):
    _, records = write_labelled(tmp_path)
    write(tmp_path / "crawl-02/a.jsonl", jsonl([records[0][1], "A new page."]))
    built, _ = follow("../partitions.md", tmp_path)
    assert "web/" in built
    assert read_manifest(tmp_path / "out/jan")["partitions"].keys() == {name for name, _ in records}
    assert read_manifest(tmp_path / "out/feb")["counts"]["skipped"] == {"duplicate": 1}
