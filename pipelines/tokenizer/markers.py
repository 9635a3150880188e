"""BOS, EOS and other special tokens: choose the EOS, and say where the result may surprise."""

import collections
import difflib
import json
import shlex
from collections.abc import Iterable, Iterator, Sequence

from shardmill.pipelines.tokenizer.encoder import Encoder, EngineChoice
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.schemas.config import Settings
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.quantities import plural
from shardmill.schemas.vocabulary import token_ids


def with_eos_token(tokenizer: FrozenTokenizer, definition: str, token: str) -> FrozenTokenizer:
    """The saved files and the tokenizer's fingerprint stay, so the cache serves any EOS, and datasets mix."""
    ids = token_ids(json.loads(definition))
    if token not in ids:  # A line break, for one, is spelt otherwise in a byte-level vocabulary.
        encoded = Encoder(definition, True, EngineChoice(name="tokenizers")).encode([token]).ids.tolist()
        special = {ids[each] for each in tokenizer.special_tokens}
        if len(encoded) != 1 or encoded[0] in special:  # such as the unknown token
            typed = "; a shell gives a line break as $'\\n'" * ("\\" in token)
            close = difflib.get_close_matches(token, tokenizer.special_tokens, 8, 0)
            raise TokenizerError(
                f"--eos-token {token!r} is not one token of {tokenizer.identity.name}; "
                f"its special tokens include {', '.join(close) or 'none'}{typed}"
            )
        token = next(name for name, id_ in ids.items() if id_ == encoded[0])
    if ids[token] == tokenizer.identity.eos_id:
        return tokenizer
    identity = tokenizer.identity.model_copy(update={"eos_id": ids[token]})
    return tokenizer.model_copy(update={"identity": identity, "eos_token": token, "eos_is_own": False})


def chat_eos_warning(tokenizer: FrozenTokenizer, asked: Settings) -> str | None:
    if not (tokenizer.eos_ends_turns and asked.eos) or asked.eos_token or tokenizer.parse_special:
        return None
    other = shlex.quote(tokenizer.document_end or "TOKEN")
    return (
        f"each document ends in {tokenizer.eos_token}, the EOS of {tokenizer.identity.name}, which ends a "
        f"turn in its chats. For plain text you may want --eos-token {other}"
    )


def count_special_tokens(
    tokenizer: FrozenTokenizer, settings: Settings, documents: Iterable[Sequence[int]]
) -> collections.Counter[str]:
    """Counts documents by the special tokens that came from their text. They have no markers yet."""
    counts, identity, unsplittable = (
        collections.Counter[str](),
        tokenizer.identity,
        set(tokenizer.unsplittable),
    )
    if (tokenizer.parse_special or unsplittable) and not settings.chat:
        for ids in filter(len, documents):
            counts["doubled_bos"] += bool(settings.bos) and ids[0] == identity.bos_id
            counts["doubled_eos"] += settings.eos and ids[-1] == identity.eos_id
            counts["with_special_tokens"] += bool(unsplittable) and not unsplittable.isdisjoint(ids)
    return counts


def special_token_warnings(
    tokenizer: FrozenTokenizer, counts: collections.Counter[str], spelling: int, sampled: int
) -> Iterator[str]:
    """`counts` are those of `count_special_tokens`. Of `sampled` texts, `spelling` spell a special token."""
    if count := counts["with_special_tokens"]:
        yield (
            f"in {plural(count, 'document')}, text that spells a special token became that token, as it does "
            f"in AutoTokenizer: the vocabulary of {tokenizer.identity.name} has "
            f"{', '.join(list(tokenizer.unsplittable.values())[:3])} among its ordinary pieces. "
            "To avoid that, change such text in the corpus"
        )
    if spelling * 10 > sampled and set(tokenizer.special_tokens) - set(tokenizer.unsplittable.values()):
        outcome = "" if tokenizer.unsplittable else ", which was encoded as ordinary text"
        yield (
            f"{spelling:,} of {sampled:,} sampled documents spell a special token{outcome}. "
            "If they are meant as tokens, build with --special-tokens parse"
        )
    for marker, token, verb in (
        ("bos", tokenizer.bos_token, "starting"),
        ("eos", tokenizer.eos_token, "ending"),
    ):
        if count := counts[f"doubled_{marker}"]:
            yield (
                f"{plural(count, 'document')} got {token} twice, since the build adds one to a text already "
                f"{verb} with it. If every text has its own, pass --no-{marker}"
            )
