import random

import pytest

from corpora import jsonl, write


@pytest.fixture(scope="package")
def ragged(stages, tmp_path_factory):
    """Two datasets with rows of 32 tokens, which hold several documents and more or less padding."""

    def make(seed, val_size):
        folder, chance = tmp_path_factory.mktemp("ragged"), random.Random(seed)
        texts = ["".join(chance.choices("abcdefgh ", k=chance.randrange(2, 30))) + "." for _ in range(90)]
        source = write(folder / "texts.jsonl", jsonl(texts))
        stages.run(source, folder / "out", max_seq_len=32, packing="best-fit", val_size=val_size)
        return folder / "out"

    return make(0, 23), make(1, 6)
