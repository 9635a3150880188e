"""`--tokenizer bytes`: a token for each byte of UTF-8, with nothing to download."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = "<|endoftext|>"  # id 256
BOS = "<|startoftext|>"  # id 257


def save_bytes_tokenizer(folder: Path) -> None:
    """Write a byte-level BPE without merges, in which a byte's id is its value."""
    # ByteLevel spells printable bytes as themselves, and the others as U+0100 onward, in order.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 0xFF))
    vocab = {(chr(byte) if chr(byte) in alphabet else next(stand_ins)): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS, BOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "bos_token": BOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
