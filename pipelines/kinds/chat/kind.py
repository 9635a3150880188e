"""The kind of --chat. It imports Jinja only when it is used, which spares the workers of a plain build."""

from collections.abc import Callable, Sequence
from typing import Any

from shardmill.pipelines.curation.minhash import Signatures
from shardmill.pipelines.curation.steps import Step
from shardmill.pipelines.curation.words import Words
from shardmill.pipelines.kinds.base import DocumentEncoder, Kind, SavedTokenizer
from shardmill.pipelines.kinds.chat import spoken
from shardmill.pipelines.kinds.chat.encoding.format import ChatFormat
from shardmill.pipelines.kinds.chat.encoding.vocabulary import Vocabulary
from shardmill.pipelines.kinds.chat.records import TakeConversation
from shardmill.pipelines.tokenizer import CheckedEncoder, FrozenTokenizer
from shardmill.schemas.settings import Settings


class Chat(Kind):
    noun = "conversation"
    keeps_whole = has_own_markers = may_skip = True
    signature_parts = 2  # the last answer, and what leads to it

    def __init__(self, settings: Settings, tokenizer: SavedTokenizer) -> None:
        from shardmill.pipelines.kinds.chat.encoding.template import compile_template

        super().__init__(settings, tokenizer)
        self._format = ChatFormat.of(tokenizer, settings)
        self.fingerprint = self._format.fingerprint
        for source in self._format.templates.values():
            compile_template(source)  # It raises for one that is not Jinja, before anything slow is done.

    def take_step(self, text_columns: Sequence[str], filtered_by: Sequence[str]) -> Step:
        names = frozenset(name.lower().partition(".")[0] for name in filtered_by)
        return TakeConversation(text_columns[0], self._format.words, text_columns[1:], names)

    def encoder(self, tokenizer: FrozenTokenizer, folder: str) -> DocumentEncoder:
        from shardmill.pipelines.kinds.chat.encoding.encoder import ChatEncoder

        definition = tokenizer.definition(folder)
        return ChatEncoder(self._format, definition, CheckedEncoder(tokenizer, folder).encode)

    def reference(self, auto_tokenizer: Any, saved: SavedTokenizer) -> Callable[[str], list[int]]:
        from shardmill.pipelines.kinds.chat.reference import ChatReference

        definition = saved.read(saved.identity.definition()).decode()
        return ChatReference(self._format, definition, auto_tokenizer).ids_of

    def compared_text(self, document: str) -> str:
        return spoken.spoken_text(document)

    def signatures(self, documents: Sequence[str], words: Callable[[], Words]) -> Signatures:
        return spoken.conversation_signatures(documents)

    def exact_forms(self, documents: Sequence[str]) -> dict[int, str]:
        return {at: spoken.without_parts(each) for at, each in enumerate(documents) if '"content": [' in each}

    def validation_keys(self, documents: Sequence[str]) -> list[str]:
        """So that other answers to a held-out question do not stay in training."""
        return list(map(spoken.first_question, documents))

    def stop_ids(self, tokenizer: FrozenTokenizer, folder: str) -> list[int]:
        from shardmill.pipelines.kinds.chat.encoding.render import Renderer

        renderer = Renderer(self._format, Vocabulary(tokenizer.definition(folder)))
        return list(dict.fromkeys(renderer.stop_ids() + self._format.pair_eos))
