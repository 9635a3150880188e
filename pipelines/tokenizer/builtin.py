"""`--tokenizer bytes`: a token for each byte of UTF-8, with nothing to download."""

import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = "<|endoftext|>"  # id 256
BOS = "<|startoftext|>"  # id 257


def byte_vocabulary() -> dict[str, int]:
    """Each byte as a byte-level tokenizer spells it, with its value as its id."""
    # ByteLevel spells printable bytes as themselves, and the others as U+0100 onward, in order.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    stand_ins = itertools.count(0x100)
    return {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}


def save_bytes_tokenizer(folder: Path) -> None:
    """Write a byte-level BPE without merges."""
    tokenizer = Tokenizer(models.BPE(byte_vocabulary(), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS, BOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "bos_token": BOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
