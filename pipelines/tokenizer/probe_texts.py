"""The texts on which every engine is compared with AutoTokenizer."""

import itertools
import string
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.pipelines.tokenizer.unicode import CodePoints, code_points
from shardmill.schemas.hashing import mix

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
_RUN_LENGTHS = (*range(2, 18), 31, 33, 64, 79, 257)
# Every Python has these: its manual's topics, with prose and tables; code; and tables in code.
_REAL_FILES = ("pydoc_data/topics.py", "argparse.py", "difflib.py", "encodings/cp437.py", "html/entities.py")
_REAL_CHARACTERS, _PAGE_CHARACTERS = 60_000, 3000

# Unicode assigns nothing in planes 4 to 13.
_ASSIGNABLE = code_points("0-D7FF E000-3FFFF E0000-E0FFF F0000-10FFFF")
# Ideographs, Hangul and private use: long stretches of one class, without marks.
_UNIFORM = code_points("3400-4DB5 4E00-9FD5 AC00-D7A3 E000-F8FF 17000-187EC 20000-3FFFF F0000-10FFFF")
_UNIFORM_GROUP = 64


def real_texts() -> list[str]:
    """Prose, code and tables from Python's standard library."""
    paths = [Path(sysconfig.get_path("stdlib"), name) for name in _REAL_FILES]
    files = [path.read_text("utf-8")[:_REAL_CHARACTERS] for path in paths if path.exists()]
    return [
        text[at : at + _PAGE_CHARACTERS] for text in files for at in range(0, len(text), _PAGE_CHARACTERS)
    ]


def runs() -> list[str]:
    """Runs of one character, as in rules and tables. They can be split in many ways, which often tie."""
    characters = f"{string.printable}\u00a0\u2014\u2026\u2500\u2550\u3000\u30fc"
    every = [character * length for character in characters for length in _RUN_LENGTHS]
    return [*every, *(f"a {run} end|{run}|" for run in every)]


def _one_of_each_kind(added_tokens: Sequence[dict[str, Any]]) -> list[str]:
    """How an added token is matched turns on its flags, and on what it starts and ends with."""

    def kind(token: dict[str, Any]) -> tuple[bool, ...]:
        flags = (token[flag] for flag in ("single_word", "lstrip", "rstrip", "normalized", "special"))
        ends = token["content"][:1], token["content"][-1:]
        return (*flags, *map(str.isspace, ends), *map(str.isalnum, ends))

    return list({kind(token): token["content"] for token in added_tokens}.values())


def awkward_texts(added_tokens: Sequence[dict[str, Any]]) -> list[str]:
    """Odd white space, many scripts, combining marks and added tokens, alone and side by side."""
    spellings, kinds = [token["content"] for token in added_tokens], _one_of_each_kind(added_tokens)
    fragments = [*_FRAGMENTS, *spellings[:16], *kinds]
    pairs = {*itertools.product(kinds, fragments), *itertools.product(fragments, kinds)}
    draws = (mix(np.arange(2500 * 12)) % len(fragments)).reshape(-1, 12).tolist()
    return [
        *fragments,
        *(fragment * 150 for fragment in _FRAGMENTS),
        *(f"{token}a {token} b{token}{token}\n" for token in spellings),
        *(f"a{left}{right}b {left} {right} c" for left, right in sorted(pairs)),
        # A recent character takes a text down another path.
        *(f"{token} \u088f" for token in spellings),
        *(f"a{chr(code)}b {chr(code)}" for code in range(0x100)),
        *("".join(fragments[at] for at in draw[: 2 + number % 11]) for number, draw in enumerate(draws)),
    ]


def character_groups(left_out: CodePoints | None = None) -> list[str]:
    """Every code point that is or may be assigned: one to a group, or many where they are all alike."""
    chosen = _ASSIGNABLE if left_out is None else _ASSIGNABLE & ~left_out
    single, alike = (
        "".join(map(chr, np.flatnonzero(chosen & each).tolist())) for each in (~_UNIFORM, _UNIFORM)
    )
    return [*single, *(alike[at : at + _UNIFORM_GROUP] for at in range(0, len(alike), _UNIFORM_GROUP))]


def in_context(group: str) -> str:
    """Between the last and the first class of combining marks, any mark moves when it is normalized."""
    return f"a\u0345{group}\u0334 {group}'s" if len(group) == 1 else f"a {group}'s"
