"""What recurrent layers keep of a row's past. It is one state of a fixed size, where attention keeps every token.

A state cannot be rewound. So a row that is preempted loses its own, and a later prompt can skip a known prefix only as
far as a snapshot: a state that was kept from the end of one of the prefix cache's pages.
"""

from collections import OrderedDict
from typing import Any

from nanobatch.decode.row import Row

State = dict[Any, Any]  # by layer; empty at the start of a text


class States:
    def __init__(self, most: int, most_snapshots: int) -> None:
        self.most, self.most_snapshots = most, most_snapshots
        self.of_rows: dict[Row, State] = {}  # each at its row's n_cached
        self.snapshots: OrderedDict[int, State] = OrderedDict()  # by page, the least recently used first
        self.owners: set[Row] = set()  # rows whose state nobody shares, so that it may be written to

    def make_room(self, row: Row) -> bool:
        """Whether the row can have a state of its own, at the cost of snapshots if need be."""
        while row not in self.owners:
            others = [state for other, state in self.of_rows.items() if other is not row]
            if len({*map(id, others), *map(id, self.snapshots.values())}) < self.most:
                break
            if not self.snapshots:
                return False
            self.snapshots.popitem(last=False)
        return True

    def begin_step(self, row: Row) -> tuple[State, bool]:
        """The dict for a step to update, and whether its tensors may be written to. If not, the step replaces them."""
        is_own = row in self.owners
        if not is_own:
            self.of_rows[row] = dict(self.of_rows.get(row, {}))
            self.owners.add(row)
        return self.of_rows[row], is_own

    def share(self, row: Row) -> State:
        self.owners.discard(row)
        return self.of_rows[row]

    def start_from(self, row: Row, state: State) -> None:
        self.owners.discard(row)
        self.of_rows[row] = state

    def take_snapshot(self, row: Row, page: int) -> None:
        if page not in self.snapshots:
            self.snapshots[page] = self.share(row)
        if len(self.snapshots) > self.most_snapshots:
            self.snapshots.popitem(last=False)

    def release(self, row: Row) -> None:
        self.owners.discard(row)
        self.of_rows.pop(row, None)
