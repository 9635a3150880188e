"""Build a list of texts, and ask AutoTokenizer what should have come out."""

import json

from transformers import AutoTokenizer

from corpora import build, jsonl, read_documents, write

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
ROBERTA = "FacebookAI/roberta-base"
BERT = "google-bert/bert-base-uncased"


def build_texts(tmp_path, texts, name="out", **settings):
    """The manifest, and each document's ids."""
    manifest = build(write(tmp_path / "a.jsonl", jsonl(texts)), tmp_path / name, **settings)
    return manifest, [ids for _, ids in sorted(read_documents(tmp_path / name).items())]


def report_of(dataset):
    return json.loads((dataset / "build.json").read_bytes())


def autotokenizer_ids(location, texts, special_tokens="text"):
    options = {"add_special_tokens": False, "split_special_tokens": special_tokens == "text"}
    return AutoTokenizer.from_pretrained(location)(texts, **options)["input_ids"]
