"""Results on their way to --output. One mechanism gives input order, resume and several ranks:

    out.jsonl.journal/rank0-5f3a9c01.jsonl    a header, then a line for each prompt, as it finishes
                      rank1-77b2e6d4.jsonl    each rank of each run has a journal of its own
    out.jsonl                                 all journals merged in order, once every prompt is in one
    out.jsonl.job.json                        their header, which is kept when they go

Versions 1 and 2 of the format, which every later release must read (tests/data/journal_v*), are UTF-8 JSON Lines:

- The header has `format` and `version`, the keys of `settings_of` in job.py, the number of `rows`, and in `prompts`
  the `rows_digest` of their hashes. A setting or an option that is absent is newer than the journal, and had its
  default. `output_format` is absent only in those of release 0.1.
- Each further line has a row's `index`, its `row_hash` in hex as `hash`, and its lines of the output as `results`.
  It counts only if it ends in a newline and parses. Of two for one row, the first counts, in order of file name.
- From version 2, the rows may change from one run to the next, and `updates` says that the job adds to its output.

Other files in the folder serve the running job only.
"""

import json
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from nanobatch.jobs.inputs.prompts import RULES, Prompts
from nanobatch.jobs.journal.ranks import Rank, lock, make_private, meet
from nanobatch.jobs.journal.record import changes, inherited, read_record
from nanobatch.jobs.matching import NONE, Spool, pair, unpaired
from nanobatch.jobs.results import Json, json_line, rows_digest

FORMAT, VERSION = "nanobatch journal", 2


@dataclass
class Entries:
    """What the journals hold."""

    results: Spool  # each is a list, with one prompt's lines of output
    places: "array[int]"  # for each row, where its results are among those
    gone: list[int]  # places whose row is no longer in the input


@dataclass
class Journal:
    output: Path
    rank: Rank
    prompts: Prompts
    header: Json
    files: ExitStack  # closes what the job has opened
    stale: list[Path] = field(default_factory=list)  # journals that --overwrite will remove
    file: IO[bytes] | None = None  # this rank's own journal, once the job has begun

    @property
    def folder(self) -> Path:
        return folder_of(self.output)

    def paths(self) -> list[Path]:
        return [path for path in journals_of(self.output) if path not in self.stale]

    def adopt(self, path: Path) -> None:
        """Refuse a journal of another job. From one of this job, take the seed and all else that was settled."""
        theirs = read_header(path)
        if self.header["retry"] and not theirs.get("retry"):
            raise ValueError(f"{self.folder} holds an unfinished job; finish it with --resume, and then --retry")
        if differences := "; ".join(changes(theirs, self.header).values()):
            cure = "remove that folder to drop the unfinished --retry" if theirs.get("retry") else "use --overwrite"
            raise ValueError(f"{self.folder} is from another job: {differences}; undo that, or {cure}")
        self.header |= inherited(theirs) | {"output_format": theirs.get("output_format", "jsonl")}
        self.header |= {key: theirs.get(key, False) for key in ("overwrite", "retry", "updates")}

    def begin(self, drawn_seed: int | None) -> IO[bytes]:
        """Meet the other ranks and open this rank's journal."""
        if self.rank.number == 0:
            for path in self.stale:
                path.unlink()
        seed = drawn_seed if self.header["seed"] is None else self.header["seed"]
        path = meet(self.folder, self.rank, json_line(self.header | {"seed": seed}).encode())
        if read_header(path)["prompts"] != self.header["prompts"]:
            raise ValueError(f"rank {self.rank.number} has other prompts than rank 0; give every rank the same file")
        self.adopt(path)
        if self.rank.number != 0:
            self.files.enter_context(lock(self.folder, first=False))
        self.file = self.files.enter_context(path.open("ab"))
        return self.file

    def append(self, index: int, results: list[Json]) -> None:
        """One line holds all samples of a prompt, so a prompt is either there or not."""
        assert self.file is not None
        entry = {"index": index, "hash": f"{self.prompts.hashes[index]:016x}", "results": results}
        self.file.write(json_line(entry).encode())
        self.file.flush()

    def lines(self) -> Iterator[tuple[int, int, list[Json]]]:
        """Each finished prompt's index, hash and results. A torn or damaged line is a prompt that is still to do."""
        for path in self.paths():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, LookupError, TypeError):  # the header ends here too
                        entry = json.loads(line)
                        if line.endswith(b"\n"):
                            yield entry["index"], int(entry["hash"], 16), entry["results"]

    def entries(self, wanted: bytearray) -> Entries:
        """A row that stands where it stood takes its own results. The others take those of the same content."""
        hashes, results = self.prompts.hashes, Spool(self.output.parent, self.files)
        places, moved, contents = array("q", [NONE]) * len(hashes), array("Q"), array("Q")
        for index, known, lines in self.lines():
            if index >= len(hashes) or hashes[index] != known:
                moved.append(len(results))
                contents.append(self.prompts.content_answered(lines[0]))
            elif places[index] == NONE:
                places[index] = len(results)
            results.append(lines)
        if not moved:
            return Entries(results, places, [])
        free = sorted((index for index in range(len(hashes)) if places[index] == NONE), key=lambda i: not wanted[i])
        rows = array("Q", (self.prompts.content_of(record.data) for _, record in self.prompts.records()))
        pairs = pair((rows[index] for index in free), contents)
        for index, at in zip(free, pairs, strict=True):
            places[index] = NONE if at == NONE else moved[at]
        return Entries(results, places, [moved[at] for at in unpaired(pairs, len(moved))])

    def tidy(self) -> None:
        """Without journals, the folder has no more use."""
        with suppress(OSError):
            if not journals_of(self.output):
                for path in [*self.folder.glob("*.waiting"), *self.folder.glob("running/*")]:
                    path.unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    (self.folder / "running").rmdir()
                try:
                    (self.folder / "lock").unlink(missing_ok=True)  # while we hold it, so it is no other job's
                except PermissionError:  # Windows removes no file that is open
                    self.files.close()
                    (self.folder / "lock").unlink(missing_ok=True)
                self.files.close()
                self.folder.rmdir()


def folder_of(output: Path) -> Path:
    return output.with_name(output.name + ".journal")


def journals_of(output: Path) -> list[Path]:
    return sorted(folder_of(output).glob("rank*.jsonl"))


@contextmanager
def open_journal(output: Path, rank: Rank, prompts: Prompts, job: Json, resume: bool) -> Iterator[Journal]:
    """Claim the output and check it against what is there. Nothing is changed or lost before `begin`."""
    rows = {"rows": len(prompts.hashes), "prompts": rows_digest(prompts.hashes)}
    header = json.loads(json_line({"format": FORMAT, "version": VERSION, **job, **rows}))
    with ExitStack() as files:
        journal = Journal(output, rank, prompts, header, files)
        if rank.number == 0:
            make_private(journal.folder)
            files.enter_context(lock(journal.folder, first=True))
        try:
            if resume:
                for path in journal.paths():
                    journal.adopt(path)
            elif job["overwrite"]:
                journal.stale = journal.paths()
            elif journal.paths():
                raise FileExistsError(f"{journal.folder} holds an unfinished job; add --resume, or --overwrite")
            elif output.exists():
                cure = "add --resume to keep its results and run the new rows, or --overwrite to replace it"
                raise FileExistsError(f"{output} exists; {cure}")
            yield journal
        finally:
            if rank.number == 0 or journal.file:
                journal.tidy()


def read_header(path: Path) -> Json:
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError):
        header: Json = json.loads(file.readline())
        if header["format"] == FORMAT and header["version"] <= VERSION:
            return header
    raise ValueError(f"{path} is damaged, or is from a newer nanobatch; upgrade, or remove it to do its rows again")


def rules_of(output: Path) -> int:
    """Those of the job that --resume or --retry will go on with. They decide how its rows are read."""
    journals = journals_of(output)
    if not journals and not output.exists():
        return RULES
    earlier = read_header(journals[0]) if journals else read_record(output)
    return int(inherited(earlier)["rules"]) if earlier else 1
