"""The output after --retry: the old one, with new results in place of those that failed or were cut."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.outputs.csv_output import as_cell
from nanobatch.jobs.outputs.finished import Finished
from nanobatch.jobs.outputs.joining import Table, input_cells, result_cells


def spliced(
    old: Finished, retried: bytearray, merged: Path, convert: Callable[[Record, bytes], Any]
) -> Iterator[tuple[Record, list[Any]]]:
    """Each prompt's samples. `merged` has a line for each sample of the retried prompts, to `convert` to their form."""
    with closing(old.read()) as prompts, merged.open("rb") as lines:
        for saved, is_retried in zip(prompts, retried, strict=True):
            if is_retried:
                new = [convert(saved.record, line) for line in islice(lines, len(saved.samples))]
                for sample, (reason, fresh) in enumerate(zip(saved.reasons, new, strict=True)):
                    if reason != "stop" or saved.request.num_beams > 1:  # a mix of two rankings could repeat a beam
                        saved.samples[sample] = fresh
            yield saved.record, saved.samples


def write_retried_lines(old: Finished, retried: bytearray, merged: Path, path: Path) -> None:
    with path.open("wb") as file:
        for _, samples in spliced(old, retried, merged, lambda record, line: line):
            file.writelines(samples)


class RetriedTable(Table):
    """The old columns keep their places. Any that only the new results fill come last."""

    def __init__(self, old: Finished, retried: bytearray, merged: Path) -> None:
        super().__init__(old.prompts, old.inputs, merged, lambda index: bool(retried[index]), old.has_samples)
        self.old, self.retried, self.added = old, retried, list(old.added)
        self.places: list[int] = []  # for each of self.keys, its column among the added ones
        known = {as_cell(name): place for place, name in enumerate(self.added)}  # a CSV file has them escaped
        for key, name in zip(self.keys, self.names[len(self.inputs) :], strict=True):
            if key[0] != "json" and f"result_{name}" in known:  # a field of the old results' json has this name
                name = f"result_{name}"
            if as_cell(name) not in known:
                known[as_cell(name)] = len(self.added)
                self.added.append(name)
            self.places.append(known[as_cell(name)])
        self.names = self.inputs + self.added

    def groups(self) -> Iterator[list[list[Any]]]:
        for record, samples in spliced(self.old, self.retried, self.merged, self.cells_of):
            cells = input_cells(record)
            own = [cells.get(name) for name in self.inputs]
            yield [own + sample + [None] * (len(self.added) - len(sample)) for sample in samples]

    def cells_of(self, record: Record, line: bytes) -> list[Any]:
        cells = dict(zip(self.places, result_cells(json.loads(line), record, self.keys), strict=True))
        return [cells.get(place) for place in range(len(self.added))]
