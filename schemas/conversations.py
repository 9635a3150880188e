"""What reading a conversation and encoding it have in common."""

from typing import Any

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The names that a message's reasoning goes by. The first that it has counts."""

TRAINED = 2**31
"""Until a shard is written, this bit of a token is its loss mask, so the two cannot come apart."""


def content_text(message: Message) -> str:
    """Its content is text, a list of text parts, or, beside tool calls, nothing."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class BadConversationError(ValueError):
    """Its message is the cause. It makes a bad record, and never reaches the caller."""
