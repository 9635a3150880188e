"""What cleaning sees of a conversation: what is said, without the roles, keys and tools that most share."""

import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardmill.pipelines.curation.benchmarks import MOST_WORDS
from shardmill.pipelines.curation.minhash import GRAM_WORDS, HASHES, Signatures, signatures_of
from shardmill.pipelines.curation.words import split_words
from shardmill.pipelines.kinds.chat.messages import REASONING_KEYS, Message, content_text

# In front of a question, so that the shortest has a signature too.
_FILLER = "q " * GRAM_WORDS


def spoken_text(document: str) -> str:
    return _joined(_messages(document))


def without_parts(document: str) -> str:
    """The same conversation, with each list of text parts joined. Only a template may tell the two apart."""
    conversation = json.loads(document)
    for message in conversation.get("messages", ()):
        if isinstance(message["content"], list):
            message["content"] = content_text(message)
    return json.dumps(conversation, ensure_ascii=False)


def first_question(document: str) -> str:
    """The whole document stands in where the user says nothing."""
    questions = (content_text(each).strip() for each in _messages(document) if each["role"] == "user")
    return next(filter(None, questions), document)


def conversation_signatures(documents: Sequence[str]) -> Signatures:
    """Their bytes come in turn from the last answer, and from what leads to it.

    One signature of all the text would make near copies of all that share a long instruction. Only the answer
    tells those apart, so a conversation whose answer is as short as a label has no signature.
    """
    questions, answers = [], []
    for document in documents:
        messages = [each for each in _messages(document) if each["role"] not in ("system", "developer")]
        last = max((at for at, each in enumerate(messages) if each["role"] == "assistant"), default=0)
        questions.append(_FILLER + _joined(messages[:last]))
        answers.append(_joined(messages[last:]))
    signatures = np.zeros((len(documents), HASHES), np.uint8)
    signatures[:, 0::2] = signatures_of(split_words(questions), slice(0, None, 2))
    words = split_words(answers)
    signatures[:, 1::2] = signatures_of(words, slice(1, None, 2))
    signatures[np.diff(words.tenths_before()[words.bounds]) < 10 * MOST_WORDS] = 0
    return signatures


def _messages(document: str) -> list[Message]:
    conversation = json.loads(document)
    if "messages" in conversation:
        return list(conversation["messages"])
    pair = {"user": conversation["prompt"], "assistant": conversation["completion"]}
    return [{"role": role, "content": content} for role, content in pair.items()]


def _joined(messages: Iterable[Message]) -> str:
    return "\n\n".join(text for message in messages for text in _texts(message))


def _texts(message: Message) -> Iterator[str]:
    yield next(filter(None, map(message.get, REASONING_KEYS)), "")
    yield content_text(message)
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield from map(
            str, (name, *(json.loads(arguments) if isinstance(arguments, str) else arguments).values())
        )
