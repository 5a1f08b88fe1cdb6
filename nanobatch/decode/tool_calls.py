"""Tool calls that the model chooses to make: a row writes freely until it opens a call, and then under a constraint.

call_formats.py learns from the chat template what a call looks like.
"""

import re
from dataclasses import dataclass

from nanobatch.decode.call_arguments import Arguments
from nanobatch.decode.reasoning import ReasoningRow
from nanobatch.decode.row import Row, Stops
from nanobatch.request.result import Result
from nanobatch.schema import Guide
from nanobatch.tokenizer import Json, Tokenizer


@dataclass(eq=False)
class Toolbox:
    """One list of tools in one template's format."""

    triggers: Stops  # a text that starts with one of these is a call
    guide: Guide  # for that whole text
    tokenizer: Tokenizer  # to which the format's special tokens are text
    before: re.Pattern[str]  # what comes before a call's arguments, and what after. One has the tool's name as a group
    after: re.Pattern[str]
    arguments: dict[str, Arguments]  # by the tools' names
    reopens: bool  # each call has its own trigger. Otherwise one opens a list of all, which ends the turn

    def parse(self, text: str) -> list[Json]:
        """The calls in a text that the guide has accepted."""
        calls, at = [], 0
        while before := self.before.match(text, at):
            [first, *_] = before.groups() or self.arguments  # a name comes last only after JSON, which any tool reads
            arguments, end = self.arguments[first].read(text, before.end())
            after = self.after.match(text, end)
            assert after is not None
            [name] = before.groups() + after.groups()
            calls.append({"name": name, "arguments": arguments})
            at = after.end()
        return calls


@dataclass(eq=False, kw_only=True)
class CallingRow(Row):
    """While a call is open, `guide` is set, `written` is that call, and `content` is the free text before it."""

    toolbox: Toolbox
    content: bytes = b""
    calls: tuple[Json, ...] = ()  # the closed ones

    def check_stops(self, n_bytes: int) -> None:
        super().check_stops(n_bytes)
        if self.stop_at is None and (at := self.toolbox.triggers.find(self.written, 0, n_bytes)) is not None:
            self.open_call(at)

    def open_call(self, at: int) -> None:
        if self.written.rfind(b"<think>") > self.written.rfind(b"</think>"):  # the model is only planning one
            return
        guide = self.toolbox.guide
        state = guide.automaton.read(guide.start, self.written[at:])
        if not state:  # the token went on as no call does, as in "<call>."
            return
        if not self.fits(guide.closing(state)):
            self.written, self.finish_reason = self.written[:at], "length"
            return
        self.content, self.written = self.written[:at], self.written[at:]
        self.guide, self.state = guide, state
        self.write_forced(guide)

    def end_constraint(self) -> None:
        if not self.toolbox.reopens or len(self.calls) + 1 >= self.request.max_calls or self.room == 0:
            return super().end_constraint()
        self.calls += tuple(self.toolbox.parse(self.written.decode()))
        self.guide, self.state, self.written = None, None, self.content
        self.stop_from = len(self.new_bytes())

    def new_bytes(self) -> bytes:
        if not self.guide:
            return super().new_bytes()
        return self.content.removeprefix(b" ") if self.strip_space else self.content

    def text(self) -> str:
        return super().text().rstrip() if self.calls or self.guide else super().text()

    def settled_text(self) -> str:
        """Less what may be the start of a call, and the white space before that."""
        data = super().settled_text().encode()
        return data[: self.toolbox.triggers.partial(data)].decode().rstrip()

    def result(self) -> Result:
        result = super().result()
        if result.error is None:
            last = self.toolbox.parse(self.written.decode()) if self.guide else []
            result.tool_calls = [*self.calls, *last] or None
        return result


@dataclass(eq=False)
class ReasoningCallingRow(ReasoningRow, CallingRow):
    """Calls belong to the answer."""
