"""Small tokenizers, trained here, under the normalizers and split patterns of models that need a login."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from corpora import make_texts, real_documents

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _either(*patterns):
    return "|".join(patterns)


def _splits(*patterns):
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


def _byte_level(texts, steps, normalizer=None, use_regex=False, alphabet=None, **model):
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if alphabet is None else alphabet
    trainer = trainers.BpeTrainer(
        vocab_size=4000, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _sentencepiece(texts, normalizer, pre_tokenizer):
    """Trained on words, as SentencePiece is, and then run on whole texts."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(split=False), *_splits(r"\n|\d|▁*[^▁\n\d]+|▁+")]
    )
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=4000, special_tokens=names, limit_alphabet=400, show_progress=False
    )
    trained.train_from_iterator(texts, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_special_tokens(names[:3])
    return tokenizer


def _llama3(texts):
    pattern = _either(_CONTRACTION, rf"{_LEAD}\p{{L}}+", r"\p{N}{1,3}", rf"{_SYMBOLS}[\r\n]*", _SPACES)
    return _byte_level(texts, _splits(pattern), ignore_merges=True)


def _qwen(texts):
    pattern = _either(_CONTRACTION, rf"{_LEAD}\p{{L}}+", r"\p{N}", rf"{_SYMBOLS}[\r\n]*", _SPACES)
    tokenizer = _byte_level(texts, _splits(pattern), normalizers.NFC())
    tokenizer.add_tokens([AddedToken("<tool_call>", normalized=False)])
    return tokenizer


def _deepseek(texts):
    pattern = _either(
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        "[^\r\n" r"\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+" "[\r\n]*",
        r"\s*" "[\r\n]+" r"|\s+(?!\S)|\s+",
    )
    steps = _splits(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", pattern)
    return _byte_level(texts, steps, normalizers.Sequence([]))


def _o200k(texts):
    words = (f"{word}{_CONTRACTION}?" for word in _WORDS)
    pattern = _either(*words, r"\p{N}{1,3}", rf"{_SYMBOLS}[\r\n/]*", _SPACES)
    return _byte_level(texts, _splits(pattern), ignore_merges=True)


def _gemma(texts):
    split = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer = _sentencepiece(texts, normalizers.Replace(" ", "▁"), split)
    runs = [character * count for character in "\n▁\t" for count in range(2, 9)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (*runs, "<table>", "</s>x")])
    return tokenizer


def _mistral(texts):
    return _sentencepiece(texts, None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False))


def _mistral_legacy(texts):
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return _sentencepiece(texts, normalizer, None)


def _mistral_tekken(texts):
    pattern = _either(*_WORDS, r"\p{N}", rf"{_SYMBOLS}[\r\n/]*", _SPACES)
    return _byte_level(texts, _splits(pattern), ignore_merges=True)


def _starcoder(texts):
    """Its vocabulary lacks the bytes that its training text did."""
    return _byte_level(texts, [pre_tokenizers.Digits(individual_digits=True)], use_regex=True, alphabet=[])


def _own_pattern(texts):
    """gigatoken has no splitter for it."""
    return _byte_level(texts, _splits(r" ?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+|\s+"))


FAMILIES = {
    "llama3": _llama3,
    "qwen": _qwen,
    "deepseek": _deepseek,
    "o200k": _o200k,
    "gemma": _gemma,
    "mistral": _mistral,
    "mistral-legacy": _mistral_legacy,
    "mistral-tekken": _mistral_tekken,
    "starcoder": _starcoder,
    "own-pattern": _own_pattern,
}


def save_family(name, folder, texts=None):
    """Symbols are trained on with their neighbours, so that a boundary in the wrong place changes the ids."""
    symbols = [f"I saw it {chr(code)} there, {chr(code) * 2}!\n" for code in range(0x1FAE0, 0x1FAE9)] * 30
    trained = FAMILIES[name]([*(texts or [*real_documents(1, 150), *make_texts(200, 1)]), *symbols])
    PreTrainedTokenizerFast(tokenizer_object=trained, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder
