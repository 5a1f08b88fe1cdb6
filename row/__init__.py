"""One sequence while it is being written.

sequence.py      Row: its tokens, its place in a constraint, and when it ends. Start here
stops.py         stop strings
reasoning.py     a row that reasons before it answers
callbacks.py     a user's logits processor and hooks
calls.py         a row that may call tools
special.py       special tokens as text
continuation.py  tokens for text that follows other text
tokens.py        one copy of a prompt for all its rows
"""

from row.sequence import NO_TOKEN, Row, tokens_that_write

__all__ = ["NO_TOKEN", "Row", "tokens_that_write"]
