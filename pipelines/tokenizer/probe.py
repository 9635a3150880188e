"""Choose the engine, by comparing it with AutoTokenizer on awkward text."""

import itertools
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from shardmill.pipelines.tokenizer.engines import ENGINES, Engine, EngineName
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.hashing import mix
from shardmill.schemas.manifest import Checksum

Reference = Callable[[list[str]], list[list[int]]]

_FRAGMENTS = (
    *("The", "quick", "don't", "I'LL", "we've", "'s", "'S", "\u2019s", "camelCaseWord", "snake_case", "x"),
    *("0", "12", "345", "6789012", "3.14", "1,000", "\u0663\u0664", "\u00b2", "\u00bd", "\u2167", "\uff11"),
    *(" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\r", " \n ", "\x0b", "\x0c", "\x1c", "\x85"),
    *("\u00a0", "\u1680", "\u180e", "\u2003", "\u2028", "\u3000", "\u200b", "\u200d", "\u00ad", "\ufeff"),
    *("\x00", "\x04", "\x1b[0m", "\x7f", "\ufffd", "\uffff", "\ue000", "\U0010ffff", "\u2581", "\u0120"),
    *(".", "...", "!?", "->", "/", "://", "\\", '"', "<b>", "</", "{}", "#", "$", "@", "<0x41>", "##ing"),
    *("caf\u00e9", "cafe\u0301", "a\u0323\u0307", "a\u0307\u0323", "\u0301", "\u212b", "\ufb01", "\u0130"),
    *("Straße", "\u017f", "\u01c5", "ΟΔΟΣ", "Привет", "שָׁלוֹם", "مَرْحَبًا", "नमस्ते", "\u0958", "สวัสดี"),
    *("中文", "日本語です", "\uff76\uff9e", "한국어", "\u1112\u1161\u11ab", "\U00020000", "\U0001d400"),
    *("\U0001f600", "\U0001f469\u200d\U0001f4bb", "\u2764\ufe0f", "\U0001f1ef\U0001f1f5", "\U0001fae0"),
    *("\u088f", "\u1ac1", "\U000323b1"),
)


def awkward_texts(added_tokens: Sequence[str]) -> list[str]:
    """Odd white space, many scripts, combining marks and added tokens, alone and side by side."""
    marks = [mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark)[0] == "M"]
    return [*_combinations(added_tokens), *(f"e{mark}'s {mark}1{mark}\u0323" for mark in marks)]


def _combinations(added_tokens: Sequence[str]) -> list[str]:
    """These are the same under any version of Python."""
    fragments = [*_FRAGMENTS, *added_tokens[:16]]
    draws = (mix(np.arange(2500 * 12)) % len(fragments)).reshape(-1, 12).tolist()
    return [
        *fragments,
        *(fragment * 150 for fragment in _FRAGMENTS),
        *(f"{token}a {token} b{token}{token}\n" for token in added_tokens[:2000]),
        *(f"a{chr(code)}b {chr(code)}" for code in range(0x100)),
        *("".join(fragments[at] for at in draw[: 2 + number % 11]) for number, draw in enumerate(draws)),
    ]


def sweep(engine: Engine, special_tokens: Sequence[str]) -> str:
    """A hash of the ids for awkward texts, and for each character on which Unicode tables might differ."""
    codes = [*range(0x3400), *range(0x9F00, 0xAC00), *range(0xF900, 0x20000), *range(0xE0000, 0xE0200)]
    # Between the last and the first class of combining marks, any mark moves.
    cases = (f"a\u0345{chr(code)}\u0334 1{chr(code)}b" for code in codes)
    texts = ["".join(itertools.islice(cases, 32)) for _ in range(0, len(codes), 32)]
    ids, lengths = engine.encode([*_combinations(special_tokens), *texts])
    return str(Checksum(ids.astype(np.uint32).tobytes(), lengths.astype(np.int64).tobytes()))


def _objection(
    engine: EngineName, definition: str, parse_special: bool, texts: list[str], reference: Reference
) -> str:
    """Why `engine` cannot be used, or nothing."""
    try:
        documents = ENGINES[engine](definition, parse_special).encode(texts).documents()
    except BaseException as error:  # A panic in a Rust library is no Exception.
        return f"{engine} cannot run this tokenizer ({str(error).partition(chr(10))[0]})"
    for text, ids, expected in zip(texts, documents, reference(texts), strict=True):
        if ids.tolist() != expected:
            return f"{engine} differs from AutoTokenizer on {text[:40]!a}"
    return ""


def choose_engine(
    wanted: str, definition: str, parse_special: bool, added_tokens: Sequence[str], reference: Reference
) -> tuple[EngineName, str]:
    """The engine to use for the tokenizer.json in `definition`, and why."""
    texts = awkward_texts(added_tokens)

    def objection_to(engine: EngineName) -> str:
        return _objection(engine, definition, parse_special, texts, reference)

    reason = "as asked"
    if wanted != "tokenizers":
        reason = objection_to("gigatoken")
        if not reason:
            return "gigatoken", f"it matches AutoTokenizer on {len(texts):,} awkward texts"
        if wanted == "gigatoken":
            raise TokenizerError(f"{reason}; use --engine auto or --engine tokenizers")
    if objection := objection_to("tokenizers"):
        raise TokenizerError(
            f"{objection}, so this tokenizer does more than its tokenizer.json says, and its ids "
            "cannot be reproduced; choose another --tokenizer"
        )
    return "tokenizers", reason
