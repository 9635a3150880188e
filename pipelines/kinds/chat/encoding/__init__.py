"""From a conversation to `apply_chat_template`'s ids, and a loss mask for them.

template.py renders a conversation, marks.py finds its messages in that text, turns.py finds what of it is
trained, and masks.py finds those stretches among the tokens. encoder.py puts them together.
"""
