"""Sets of stacks, stored as a graph in which equal tops and equal bottoms are shared (a graph-structured stack).

A *frame* is a node that is partly matched. A *thread* is a frame, with the set of all the stacks that lie below it.
A *state* is a set of threads. So what lies below a frame is itself a state: the one to go on from when it is matched.

Pushing and popping take the same time at any depth, and the 2**n readings of an ambiguous text share their frames.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from weakref import WeakValueDictionary

from nanobatch.schema.cache import Cache
from nanobatch.schema.nodes import Junction, Node, Repeat, Symbol

MERGE_DEPTH = 8  # frames. Below this, merged stacks are only put side by side
REWRITE_DEPTH = 60

Frame = tuple[Node, int, float]  # a node; the place in it, or the repeats still needed; the room left for repeats
Thread = tuple[Node, int, float, "State"]


class State(frozenset[Thread]):
    """Equal states are one object (see `interned`), so comparing two never walks down their stacks."""

    __slots__ = ("depth",)
    depth: int  # of its shallowest stack

    def __repr__(self) -> str:  # written out, the shared parts would make it exponentially long
        return f"<State of {len(self)} threads>"


DEAD = State()  # no stack at all
DEAD.depth = -1
ACCEPT: Thread = (Symbol(0), 0, 0, DEAD)  # the bottom of every stack. On top, it means that the text is complete
_states: WeakValueDictionary[Thread | frozenset[Thread], State] = WeakValueDictionary()
_states[frozenset()] = DEAD


def single(thread: Thread) -> State:
    if (state := _states.get(thread)) is None:
        state = State((thread,))
        state.depth = thread[3].depth + 1
        _states[thread] = state
    return state


def interned(threads: Iterable[Thread]) -> State:
    key = frozenset(threads)
    if len(key) == 1:
        return single(*key)
    if (state := _states.get(key)) is None:
        state = State(key)
        state.depth = min([thread[3].depth for thread in key]) + 1
        _states[key] = state
    return state


DONE = single(ACCEPT)


def enter(node: Node) -> Frame:
    if isinstance(node, Repeat):
        return node, node.least, node.most
    return node, 0, node.most if isinstance(node, Junction) else 0


def push(node: Node, below: State = DONE) -> State:
    return single((*enter(node), below))


class Merger:
    """Makes one state of many threads."""

    def __init__(self) -> None:
        self.work = 0  # threads handled below the top
        self._unions: Cache[tuple[frozenset[State], int], State] = Cache(capacity=200_000)

    def merged(self, threads: Collection[Thread], depth: int = MERGE_DEPTH) -> State:
        if len(threads) == 1:
            return single(*threads)
        belows: dict[Frame, set[State]] = defaultdict(set)
        for thread in threads:
            belows[thread[:3]].add(thread[3])
        # Drop a thread that only has less room than another. Otherwise `(\w+ ?){1,50}` keeps one for every count.
        rooms: dict[tuple[Node, int, State], float] = {}
        for (node, at, room), states in belows.items():
            below = states.pop() if len(states) == 1 else self.union(frozenset(states), depth - 1)
            if room > rooms.get((node, at, below), -math.inf):
                rooms[node, at, below] = room
        return interned([(node, at, room, below) for (node, at, below), room in rooms.items()])

    def union(self, states: frozenset[State], depth: int) -> State:
        if (union := self._unions.get((states, depth))) is None:
            threads = frozenset[Thread]().union(*states)
            self.work += len(states) + len(threads)
            union = self.merged(threads, depth) if depth else interned(threads)
            self._unions.keep((states, depth), union, 4 + len(states) + len(threads))
        return union


class Rewriter:
    """Changes the frames near the top of a state's stacks, so that states which act alike share a cache key."""

    def __init__(self, change: Callable[[Node, int, float], Frame]) -> None:
        self.change = change
        self._known: Cache[State, State] = Cache(capacity=200_000)

    def __call__(self, state: State, depth: int = REWRITE_DEPTH) -> State:
        if not state or depth == 0:
            return state
        if (changed := self._known.get(state)) is None:
            threads = [(*self.change(node, at, room), self(below, depth - 1)) for node, at, room, below in state]
            changed = self._known.keep(state, interned(threads), size(state))
        return changed


def size(state: State) -> int:
    """Roughly what it costs to keep a state in a cache, in hundreds of bytes."""
    return 8 + len(state)
