"""Special tokens that the corpus spells: sample them, and stop where they are markup that would go wrong.

A few are chance, as on a page about tokenizers. Many mean that the corpus was prepared for a model already.
"""

import collections
import functools
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel, Field

from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import plural
from shardmill.schemas.settings import Settings

_SAMPLED_PER_BATCH = 256
_SEARCHED_CHARACTERS = 4096
# Special tokens are markup if they start or end over this share of the documents, or occur in over that.
_EDGE_SHARE, _ANYWHERE_SHARE = 0.1, 0.5
_FEWEST_DOCUMENTS = 10
_LARGE_SAMPLE = 100


class SpecialTokenSample(BaseModel):
    """Counts of sampled documents. It is cached with the tokens, so it holds for any BOS and EOS."""

    documents: int = 0
    spelling: int = 0
    """Those that spell a special token."""
    at_edge: int = 0
    """Those that start or end with one."""
    starting: collections.Counter[str] = Field(default_factory=collections.Counter)
    ending: collections.Counter[str] = Field(default_factory=collections.Counter)
    """By token."""
    example: str = ""

    def add(self, later: "SpecialTokenSample") -> None:
        self.documents += later.documents
        self.spelling += later.spelling
        self.at_edge += later.at_edge
        self.starting.update(later.starting)
        self.ending.update(later.ending)
        self.example = self.example or later.example

    def add_batch(self, texts: Sequence[str], special_tokens: tuple[str, ...]) -> None:
        forward, backward, longest = _patterns(special_tokens)
        sampled = texts[:: -(-len(texts) // _SAMPLED_PER_BATCH)]
        self.documents += len(sampled)
        for text in sampled:
            first = forward.search(text, 0, _SEARCHED_CHARACTERS)
            last = backward.match(text[-_SEARCHED_CHARACTERS:].rstrip()[-longest:][::-1])
            starting = first[0] if first and first.start() == 0 else ""
            ending = last[0][::-1] if last else ""
            if first or last:
                self.spelling += 1
                self.at_edge += bool(starting or ending)
                self.starting.update(filter(None, [starting]))
                self.ending.update(filter(None, [ending]))
                self.example = self.example or (first[0] if first else ending)

    @property
    def is_large(self) -> bool:
        """Whether it can be judged without the rest of the corpus."""
        return self.documents >= _LARGE_SAMPLE

    def is_common(self, at_edge: int) -> bool:
        """Whether so many documents with a token at their edge are too many to be chance."""
        return 0 < at_edge == self.documents or self._exceeds(at_edge, _EDGE_SHARE)

    @property
    def is_markup(self) -> bool:
        return self.is_common(self.at_edge) or self._exceeds(self.spelling, _ANYWHERE_SHARE)

    def _exceeds(self, count: int, share: float) -> bool:
        return count >= _FEWEST_DOCUMENTS and count > share * self.documents

    def of_all(self, count: int) -> str:
        return f"{count:,} of {self.documents:,} sampled documents"


def pattern_for(words: Iterable[str]) -> str:
    """It matches the longest. Words share their starts, since there may be a thousand that start alike."""
    branches, can_end = list[str](), False
    for first, group in itertools.groupby(sorted(set(words)), lambda word: word[:1]):
        rests = [word[1:] for word in group]
        can_end |= not first
        if first:
            branches.append(
                re.escape(first) + (re.escape(rests[0]) if len(rests) == 1 else pattern_for(rests))
            )
    if len(branches) == 1 and not can_end:
        return branches[0]
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' if can_end else ''}"


@functools.lru_cache(maxsize=1)
def _patterns(special_tokens: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For the tokens, and for them reversed; and the length of the longest."""
    tokens = [token for token in special_tokens if token.strip()]
    forward, backward = pattern_for(tokens), pattern_for(token[::-1] for token in tokens)
    return re.compile(forward), re.compile(backward), max(map(len, tokens), default=1)


class _Doubled(NamedTuple):
    """A marker that the build adds, and how many sampled documents spell it in that place already."""

    token: str
    documents: int
    verb: str
    flag: str
    removal: str
    """The Jinja that takes it off a text."""


def _doubled(sample: SpecialTokenSample, tokenizer: FrozenTokenizer, settings: Settings) -> list[_Doubled]:
    markers = (
        (settings.bos, tokenizer.bos_token, sample.starting, "start", "--no-bos", ".removeprefix"),
        (settings.eos, tokenizer.eos_token, sample.ending, "end", "--no-eos", ".rstrip().removesuffix"),
    )
    return [
        _Doubled(token, counts[token], verb, flag, f"{method}({json.dumps(token, ensure_ascii=False)})")
        for is_added, token, counts, verb, flag, method in markers
        if is_added and token and counts[token]
    ]


def _becomes_token(spelling: str, tokenizer: FrozenTokenizer) -> bool:
    return tokenizer.parse_special or spelling in tokenizer.unsplittable.values()


def _removing(flags: list[str], doubled: list[_Doubled], text_columns: Sequence[str]) -> str:
    """`flags`, and the template that takes the markers off each text."""
    removals = "".join(each.removal for each in doubled)
    if len(text_columns) != 1:  # A template to paste would replace the user's own choice of text.
        return f"{shlex.join([*flags, '--template'])} with {removals} after the column that has the token"
    (column,) = text_columns
    if not column.isidentifier():
        column = f"record[{json.dumps(column, ensure_ascii=False)}]"
    return shlex.join([*flags, "--template", f"{{{{ {column}{removals} }}}}"])


def _remedy(
    flags: list[str], doubled: list[_Doubled], sample: SpecialTokenSample, text_columns: Sequence[str]
) -> str:
    """`flags`, and those that give every document each marker once."""
    if not doubled:
        return shlex.join(flags)
    removing = _removing(flags, doubled, text_columns)
    if any(each.documents < sample.documents for each in doubled):
        return removing
    keeping = shlex.join([*flags, *(each.flag for each in doubled)])
    return f"{keeping} if every document has its own, or else {removing}"


def check_special_tokens(
    sample: SpecialTokenSample,
    files: Sequence[str],
    text_columns: Sequence[str],
    tokenizer: FrozenTokenizer,
    settings: Settings,
    is_chosen: bool,
) -> None:
    """The sample is from `text_columns` of `files`; a template's text has no column.

    `is_chosen` is whether the user gave --special-tokens.
    """
    place = f"{files[0]} and {plural(len(files) - 1, 'more file')}" if files[1:] else "".join(files)
    doubled = [each for each in _doubled(sample, tokenizer, settings) if sample.is_common(each.documents)]
    if settings.special_tokens == "text" and not is_chosen and sample.is_markup:
        such_as = f" such as {sample.example}" if sample.example else ""
        flags = _remedy(["--special-tokens", "parse"], doubled, sample, text_columns)
        raise SourceError(
            f"in {place}, {sample.of_all(sample.spelling)} spell a special token{such_as}. Read as text, "
            f"it would teach a model the spelling instead of the token. If tokens are meant, pass {flags}; "
            "if text is meant, pass --special-tokens text"
        )
    if doubled := [each for each in doubled if _becomes_token(each.token, tokenizer)]:
        found = ", and ".join(
            f"{sample.of_all(each.documents)} already {each.verb} with {each.token}" for each in doubled
        )
        raise SourceError(
            f"in {place}, {found}. The build adds its own, so a model would learn to expect two; "
            f"pass {_remedy([], doubled, sample, text_columns)}"
        )


def special_token_remarks(
    sample: SpecialTokenSample, tokenizer: FrozenTokenizer, settings: Settings
) -> Iterator[str]:
    """Lines for the summary, about a sample that has passed the check."""
    # Where the vocabulary makes them tokens anyway, the manifest has the exact count.
    if sample.spelling and settings.special_tokens == "text" and not tokenizer.unsplittable:
        yield f"{sample.of_all(sample.spelling)} spell a special token, which is stored as ordinary text"
    for each in _doubled(sample, tokenizer, settings):
        if _becomes_token(each.token, tokenizer):
            yield f"{sample.of_all(each.documents)} {each.verb} with their own {each.token}, and so have two"
