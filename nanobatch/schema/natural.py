"""Tokens that a constraint allows, but that the tokenizer would never write there.

Under `positive|negative` the mask allows " p". A model means that as the start of " pity", since it has only ever seen
" positive" in one piece. So the words that may come next are listed, and of all the tokens that start one, only those
are natural with which the tokenizer does. Each word keeps its own token, so no text is lost.
"""

from collections import deque
from collections.abc import Callable, Iterator

from nanobatch.schema.automaton import Automaton
from nanobatch.schema.stacks import State
from nanobatch.schema.vocabulary import Vocabulary, byte_values

FREE = 64  # a class of more bytes than this is free text
MAX_STEPS = 10_000  # bytes that are followed from one state
MAX_WORD = 32  # bytes


def unnatural(
    automaton: Automaton, state: State, vocabulary: Vocabulary, encode: Callable[[str], list[int]]
) -> list[int]:
    if any(members.bit_count() > FREE for members, _ in automaton.moves(state).edges):
        return []
    starts: set[bytes] = set()
    natural: set[bytes] = set()
    all_whole = True
    for word, is_whole in next_words(automaton, state):
        own = [word[:size] for size in range(1, len(word) + 1)]
        starts.update(own)
        all_whole &= is_whole
        first = b""
        if is_whole or word[:1] == b" ":
            first = b"".join(vocabulary.pieces[token] for token in encode(word.decode(errors="ignore"))[:1])
        if is_whole and first in own:
            natural.add(first)
        else:  # the word goes on, or begins within a character. All that is known is whether a space joins it
            natural.update(start for start in own if start != b" " or first not in own[1:])
    # Punctuation may be the way out of a run of letters or digits, which would go on without it.
    barred = [start for start in starts - natural if all_whole or start == b" " or any(map(is_letter, start))]
    return [vocabulary.ids[start] for start in barred if start in vocabulary.ids]


def next_words(automaton: Automaton, state: State) -> Iterator[tuple[bytes, bool]]:
    """The ways on, to just past the end of a word; and whether each gets that far. It stops at its second class."""
    queue, steps = deque([(b"", state, False)]), 0
    while queue:
        word, state, has_class = queue.popleft()
        if len(word) >= MAX_WORD or (len(word) > 1 and is_letter(word[-2]) and not is_letter(word[-1])):
            yield word, True
            continue
        is_complete, edges = automaton.moves(state)
        if is_complete and word:
            yield word, True
        for members, target in edges:
            count = members.bit_count()
            if count > (1 if has_class else FREE) or steps > MAX_STEPS:
                yield word, False
            else:
                queue += [(word + bytes([byte]), target, has_class or count > 1) for byte in byte_values(members)]
                steps += count


def is_letter(byte: int) -> bool:
    """Digits count, and so does all beyond ASCII."""
    return byte > 127 or chr(byte).isalnum()
