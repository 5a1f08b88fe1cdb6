"""Token healing: where a raw prompt, or an answer that the user has begun, meets the new text.

White space joins what follows it. A model knows "Answer:" + " yes" and "\\n   " + " return", and has hardly seen
"Answer: " + "yes" or "\\n    " + "return". So a prompt's last token is taken off if it is white space, and the model
writes those characters again in tokens of its own choice. They are the *boundary* between prompt and text.

One space is part of the first new token, and only stripped from the text. Any other boundary is the row's `unhealed`,
and tokens that write no more than that count as prompt tokens.
"""

from nanobatch.decode.row import tokens_that_write
from nanobatch.request.token_text import encode_continuation
from nanobatch.tokenizer import Tokenizer

MAY_SPACE = "?"  # the boundary if the prompt ends in no white space: under a constraint, a space may come first


def heal(text: str, ids: list[int], tokenizer: Tokenizer) -> tuple[list[int], str]:
    """The prompt's ids without the boundary, and the boundary: white space, MAY_SPACE or nothing."""
    if text[-1:].strip():
        return ids, MAY_SPACE
    last = tokenizer.token_bytes[ids[-1]] if len(ids) > 1 else b""
    boundary = last.decode(errors="replace")
    if not (boundary.isspace() and text[1:].endswith(boundary)):  # a token such as ":\n" is as the model would write it
        return ids, ""
    has_choice = boundary == " " or tokens_that_write(tokenizer, last).sum() > 1
    return (ids[:-1], boundary) if has_choice else (ids, "")


def unhealed(boundary: str) -> bytes:
    return boundary.encode() if boundary.isspace() and boundary != " " else b""


def after_boundary(
    ids: list[int], boundary: str, texts: list[str], tokenizer: Tokenizer
) -> tuple[list[int], list[list[int]]]:
    """The ids of a prompt, and of each of the texts that are given to follow it."""
    spellings = [encode_continuation(tokenizer, boundary.removesuffix(MAY_SPACE) + text) for text in texts]
    common, left = 0, len(unhealed(boundary))
    for tokens in zip(*spellings, strict=False):
        left -= len(tokenizer.token_bytes[tokens[0]])
        if left < 0 or len(set(tokens)) > 1:
            break
        common += 1
    return ids + spellings[0][:common], [spelling[common:] for spelling in spellings]
