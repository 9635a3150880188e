"""The kinds of document. base.py has what the stages ask of one."""

from shardmill.pipelines.kinds.base import Kind
from shardmill.pipelines.kinds.chat.kind import Chat
from shardmill.pipelines.kinds.text import Text
from shardmill.pipelines.kinds.tokens import Tokens

KINDS: dict[str, type[Kind]] = {"text": Text, "chat": Chat, "tokens": Tokens}
"""By `Settings.kind`."""
