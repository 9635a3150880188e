"""`peer_build.py PEER CORPUS OUT`: the same job by another tool, on every core, in the peers' environment."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TOKENIZER, EOS, MAX_SEQ_LEN = "openai-community/gpt2", 50256, 2048
CORES = len(os.sched_getaffinity(0))


def bare(corpus: Path, out: Path) -> None:
    """The floor: gigatoken from each file to a flat one, with no shuffle, packing, checks or manifest."""
    files = sorted(corpus.glob("*.jsonl"))
    with ProcessPoolExecutor(CORES) as processes:
        list(processes.map(_encode_files, (files[core::CORES] for core in range(CORES)), [out] * CORES))


def _encode_files(files: list[Path], out: Path) -> None:
    import gigatoken
    import huggingface_hub
    import numpy as np

    tokenizer = gigatoken.Tokenizer(huggingface_hub.hf_hub_download(TOKENIZER, "tokenizer.json"))
    for file in files:
        encoded = tokenizer.encode_files(gigatoken.JsonlFileSource([file]), parallel=False).layout
        ids, ends = encoded.content.data.astype(np.uint16), encoded.offsets.data[1:]
        np.insert(ids, ends, EOS).tofile(out / f"{file.stem}.bin")


def datatrove(corpus: Path, out: Path) -> None:
    """It shuffles within each output file only."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(str(out), tokenizer_name_or_path=TOKENIZER, eos_token="<|endoftext|>")
    LocalPipelineExecutor(
        [JsonlReader(str(corpus)), writer], tasks=CORES, logging_dir=str(out / "logs")
    ).run()


def datasets(corpus: Path, out: Path) -> None:
    """The usual batched map. It does not shuffle, and drops each batch's last tokens."""
    import datasets
    import numpy as np
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)

    def to_rows(batch: dict[str, list[str]]) -> dict[str, object]:
        documents = tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]
        ids = np.concatenate([np.array([*each, EOS], np.uint16) for each in documents])
        return {"input_ids": ids[: len(ids) - len(ids) % MAX_SEQ_LEN].reshape(-1, MAX_SEQ_LEN)}

    texts = datasets.load_dataset("json", data_dir=str(corpus), split="train", cache_dir=str(out / "cache"))
    rows = texts.map(to_rows, batched=True, num_proc=CORES, remove_columns=texts.column_names)
    rows.save_to_disk(out / "rows")


if __name__ == "__main__":
    name, *folders = sys.argv[1:]
    os.makedirs(folders[1])
    {"bare": bare, "datatrove": datatrove, "datasets": datasets}[name](*map(Path, folders))
