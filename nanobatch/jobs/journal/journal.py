"""Results on their way to --output. One mechanism gives input order, resume and several ranks:

    out.jsonl.journal/rank0-5f3a9c01.jsonl    a header, then a line for each prompt, as it finishes
                      rank1-77b2e6d4.jsonl    each rank of each run has a journal of its own
    out.jsonl                                 all journals merged in order, once every prompt is in one
    out.jsonl.job.json                        their header, which is kept when they go

Version 1 of the format, which every later release must read (tests/journal_v1*), is UTF-8 JSON Lines:

- The header has `format` and `version`, the keys of `settings_of` in job.py, the number of `rows`, and in `prompts`
  the `rows_digest` of their hashes. A setting or an option that is absent is newer than the journal, and had its
  default. `output_format` is absent only in those of version 0.1.
- Each further line has a row's `index`, its `row_hash` in hex as `hash`, and its lines of the output as `results`.
  It counts only if it ends in a newline, parses, and has its row's hash. Of two for one row, the first counts, in
  order of file name.

Other files in the folder serve the running job only.
"""

import filecmp
import json
import os
import shutil
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO

from nanobatch.jobs.journal.ranks import Rank, leave, lock, meet
from nanobatch.jobs.journal.record import changes, write_record
from nanobatch.jobs.results import Json, has_failed, json_line, rows_digest

FORMAT, VERSION = "nanobatch journal", 1
# Version 0.1 lacked these options, so in a job that it began, a row's keys of these names are data.
DATA_IN_FIRST_RELEASE = (
    "chat_template_kwargs", "frequency_penalty", "grammar", "guided_choice", "guided_grammar", "guided_json",
    "guided_regex", "hooks", "ignore_eos", "logit_bias", "max_completion_tokens", "max_reasoning_tokens",
    "min_new_tokens", "min_tokens", "presence_penalty", "reasoning_end", "response_format", "skip_special_tokens",
    "stop_token_ids", "structured_outputs", "thinking", "tools", "top_logprobs",
)  # fmt: skip


@dataclass
class Journal:
    output: Path
    rank: Rank
    hashes: "array[int]"  # of each prompt
    header: Json
    files: ExitStack  # closes what the job has opened
    done: bytearray  # 1 for each prompt that an earlier run finished
    wanted: bytearray  # 1 for each prompt that the job runs: all, except in a retry
    stale: list[Path] = field(default_factory=list)  # journals that --overwrite will remove
    file: IO[bytes] | None = None  # this rank's own journal, once the job has begun

    @property
    def folder(self) -> Path:
        return self.output.with_name(self.output.name + ".journal")

    @property
    def is_from_first_release(self) -> bool:
        """That release wrote JSON Lines under any name, and knew fewer row options."""
        return "output_format" not in self.header

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob("rank*.jsonl"))

    def is_mine(self, index: int) -> bool:
        return index % self.rank.of == self.rank.number and bool(self.wanted[index]) and not self.done[index]

    def pick_up(self) -> None:
        """Learn from earlier runs' journals what is done already."""
        for path in self.paths():
            self.adopt(path)
        for index, _ in self.entries():
            self.done[index] = 1

    def adopt(self, path: Path) -> None:
        """Refuse a journal of another job, and take the seed from one of this job."""
        theirs = read_header(path)
        if self.header.get("retry") and not theirs.get("retry"):
            raise ValueError(f"{self.folder} holds an unfinished job; finish it with --resume, and then --retry")
        if differences := "; ".join(changes(theirs, self.header).values()):
            cure = "remove that folder to drop the unfinished --retry" if theirs.get("retry") else "use --overwrite"
            raise ValueError(f"{self.folder} is from another job: {differences}; undo that, or {cure}")
        self.header = theirs

    def begin(self, drawn_seed: int | None) -> int:
        """Meet the other ranks and start this rank's journal. Returns the job's seed."""
        if self.rank.number == 0:
            for path in self.stale:
                path.unlink()
        seed = drawn_seed if self.header["seed"] is None else self.header["seed"]
        path = meet(self.folder, self.rank, json_line(self.header | {"seed": seed}).encode())
        self.adopt(path)
        if self.rank.number != 0:
            self.files.enter_context(lock(self.folder, first=False))
        self.file = self.files.enter_context(path.open("ab"))
        return int(self.header["seed"])

    def append(self, index: int, results: list[Json]) -> None:
        """One line holds all samples of a prompt, so a prompt is either there or not."""
        assert self.file is not None
        self.file.write(json_line({"index": index, "hash": f"{self.hashes[index]:016x}", "results": results}).encode())
        self.file.flush()

    def entries(self) -> Iterator[tuple[int, list[Json]]]:
        """Each finished prompt's index and results. A torn or damaged line is a prompt that is still to do."""
        for path in self.paths():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, LookupError, TypeError):  # the header ends here too
                        entry = json.loads(line)
                        if line.endswith(b"\n") and int(entry["hash"], 16) == self.hashes[entry["index"]]:
                            yield entry["index"], entry["results"]

    def finish(self, convert: Callable[[Path, Path], None] | None = None) -> int | None:
        """The last rank to finish writes the output, and returns how many of the journals' results failed.

        For a table or a retry, `convert` makes its second file from the JSON Lines in its first.
        """
        assert self.file is not None
        self.file.close()  # other hosts see all of a file only once it is closed
        if not leave(Path(self.file.name)):
            return None
        merged, table = self.folder / "merged", self.folder / "table"
        try:
            failures = self.merge_into(merged)
            if convert:
                convert(merged, table)
                table.replace(merged)
            with merged.open("ab") as file:
                os.fsync(file.fileno())  # the journals are about to go
            if self.output.exists():
                may_replace = self.header["overwrite"] or self.header.get("retry")
                if not may_replace and not filecmp.cmp(merged, self.output, shallow=False):
                    raise FileExistsError(f"{self.output} has appeared since the job began; move it away")
                shutil.copymode(self.output, merged)
            merged.replace(self.output)
            write_record(self.output, self.header, scratch=merged)
        finally:
            merged.unlink(missing_ok=True)
            table.unlink(missing_ok=True)
        for path in self.paths():
            path.unlink()
        return failures

    def merge_into(self, path: Path) -> int:
        """Sort without holding the results: one pass measures each prompt's lines, the next puts them in place."""
        sizes, failures = array("Q", [0]) * len(self.hashes), 0
        for index, results in self.entries():
            if self.wanted[index] and not sizes[index]:
                sizes[index] = len(as_lines(results))
        for index, size in enumerate(sizes):
            if self.wanted[index] and not size:
                raise OSError(f"row {index} is missing from the journals in {self.folder}")
        starts = array("Q", accumulate(sizes, initial=0))
        with path.open("wb") as file:
            for index, results in self.entries():
                if sizes[index]:  # were a prompt there twice, the first would count in both passes
                    sizes[index] = 0
                    file.seek(starts[index])
                    file.write(as_lines(results))
                    failures += sum(map(has_failed, results))
        return failures

    def tidy(self) -> None:
        """Without journals, the folder has no more use."""
        with suppress(OSError):
            if not self.paths():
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


@contextmanager
def open_journal(output: Path, rank: Rank, hashes: "array[int]", job: Json, resume: bool) -> Iterator[Journal]:
    """Claim the output and check it against what is there. Nothing is changed or lost before `begin`."""
    header = {"format": FORMAT, "version": VERSION, **job, "rows": len(hashes), "prompts": rows_digest(hashes)}
    with ExitStack() as files:
        done, wanted = bytearray(len(hashes)), bytearray([1]) * len(hashes)
        journal = Journal(output, rank, hashes, json.loads(json_line(header)), files, done, wanted)
        if rank.number == 0:
            journal.folder.mkdir(exist_ok=True)
            files.enter_context(lock(journal.folder, first=True))
        try:
            if resume:
                journal.pick_up()
            elif job["overwrite"]:
                journal.stale = journal.paths()
            elif journal.paths():
                raise FileExistsError(f"{journal.folder} holds an unfinished job; add --resume, or --overwrite")
            elif output.exists():
                raise FileExistsError(f"{output} exists; add --overwrite to replace it, or choose another --output")
            yield journal
        finally:
            if rank.number == 0 or journal.file:
                journal.tidy()


def read_header(path: Path) -> Json:
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError):
        header: Json = json.loads(file.readline())
        if (header["format"], header["version"]) == (FORMAT, VERSION):
            return header
    raise ValueError(f"{path} is damaged, or is from a newer nanobatch; upgrade, or remove it to do its rows again")


def as_lines(results: list[Json]) -> bytes:
    return "".join(map(json_line, results)).encode()
