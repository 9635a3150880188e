"""Conversations, with loss masks. kind.py has what the builder sees of them.

records.py makes a conversation of a record, spoken.py gives what cleaning compares, and encoding/ its tokens.
"""
