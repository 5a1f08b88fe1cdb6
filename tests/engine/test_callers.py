"""One caller never stalls or hangs another: not by a slow grammar, nor by any exception."""

import asyncio
import concurrent.futures
import sys
import threading

import pytest
from scripted import random_prompts, watching, with_eos

import nanobatch.decode.constraints as task_guides
from nanobatch import Engine, generate
from nanobatch.schema import Guide

PATIENCE = 30  # seconds; only a hang takes that long
ODD_ERRORS = [
    StopIteration, StopAsyncIteration, SystemExit, KeyboardInterrupt, GeneratorExit, IndexError,
    asyncio.CancelledError, concurrent.futures.CancelledError,
]  # fmt: skip


@pytest.fixture
def endless(tiny):
    return tiny[0], with_eos(tiny[1])


def raising(error):
    def function(*_):
        raise error

    return function


def run(main):
    return asyncio.run(asyncio.wait_for(main, PATIENCE))


@pytest.mark.parametrize("error", ODD_ERRORS)
def test_any_exception_from_a_processor_ends_only_its_own_call(endless, error):
    async def main(engine):
        calls = [engine.agenerate("Hi", max_new_tokens=30), engine.agenerate("Hi", logits_processor=raising(error))]
        return await asyncio.gather(*calls, return_exceptions=True)

    with Engine(*endless) as engine:
        [good], bad = run(main(engine))
    assert good.completion_tokens == 30
    assert isinstance(bad, Exception) and error in (type(bad), type(bad.__cause__))


def test_a_wrapped_future_does_not_hang_on_stop_iteration(endless):
    async def main(engine):
        await asyncio.wrap_future(engine.submit("Hi", logits_processor=raising(StopIteration)))

    with Engine(*endless) as engine, pytest.raises(RuntimeError, match="StopIteration"):
        run(main(engine))


@pytest.mark.parametrize("error", ODD_ERRORS)
def test_a_callback_that_raises_stops_nobody(endless, error):
    added = threading.Event()
    with watching(endless[0], lambda _: added.wait(PATIENCE)), Engine(*endless) as engine:
        futures = [engine.submit("Hi", max_new_tokens=count) for count in (2, 2, 20)]
        futures[0].add_done_callback(raising(error))
        added.set()
        assert [future.result(PATIENCE)[0].completion_tokens for future in futures] == [2, 2, 20]


@pytest.mark.parametrize("method", ["add", "step"])
def test_a_broken_scheduler_leaves_nobody_waiting(endless, monkeypatch, method):
    with Engine(*endless) as engine:
        with monkeypatch.context() as patch:
            for name in (method, "clear"):
                patch.setattr(engine._scheduler, name, raising(ZeroDivisionError))
            assert isinstance(engine.submit("Hi").exception(PATIENCE), ZeroDivisionError)
        assert engine.submit("Hi", max_new_tokens=3).result(PATIENCE)[0].completion_tokens == 3


def test_ctrl_c_goes_to_its_own_thread_and_the_others_get_an_error(endless):
    def strike(steps):
        if len(steps) == 3:
            raise KeyboardInterrupt

    with watching(endless[0], strike), Engine(*endless) as engine:
        bystander = engine.stream("Hi", regex="[a-z]{99}")
        next(bystander)
        with pytest.raises(KeyboardInterrupt):
            list(engine.run(["Hello"]))
        with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
            list(bystander)
        assert next(engine.run(["Hello"], max_new_tokens=3))[0].completion_tokens == 3


@pytest.mark.parametrize("as_keyword", [True, False])
def test_a_grammar_compiles_once_while_the_others_go_on(endless, monkeypatch, as_keyword):
    began, may_end, compiled, real = threading.Event(), threading.Event(), [], task_guides.from_regex
    pattern, interval = f"slow{as_keyword}[0-9]", sys.getswitchinterval()

    def from_regex(source):
        if source == pattern:
            compiled.append(sys.getswitchinterval())
            began.set()
            assert may_end.wait(PATIENCE)
        return real(source)

    async def main(engine):
        prompt, options = ("Hi\n", {"regex": pattern}) if as_keyword else ({"prompt": "Hi\n", "regex": pattern}, {})
        slow = asyncio.gather(*(engine.agenerate(prompt, token_healing=False, **options) for _ in range(20)))
        await asyncio.to_thread(began.wait, PATIENCE)
        others = await asyncio.gather(engine.agenerate("Hi", max_new_tokens=3), engine.agenerate("Hi", regex="[ab]c"))
        assert [result.error for [result] in others] == [None, None] and not slow.done()
        may_end.set()
        return await slow

    monkeypatch.setitem(task_guides.COMPILERS, "regex", from_regex)
    with Engine(*endless) as engine:
        assert all(result.text.startswith("slow") for [result] in run(main(engine)))
    assert len(compiled) == 1 and compiled[0] < interval


@pytest.mark.parametrize("options", [{}, {"n": 2, "temperature": 1, "seed": 0}, {"num_beams": 2}])
def test_slow_masks_are_computed_on_a_worker_thread_and_change_no_text(endless, monkeypatch, options):
    options = options | {"regex": "[a-h][i-p][q-z][0-9]"}
    expected, real = generate(*endless, "Hi", **options), Guide.mask
    held, may_end = threading.Event(), threading.Event()

    def mask(self, state):
        if threading.current_thread().name == "nanobatch worker":
            held.set()
            assert may_end.wait(PATIENCE)
        return real(self, state)

    monkeypatch.setattr("nanobatch.engine.workers.SLOW_MASK", -1)
    monkeypatch.setattr(Guide, "mask", mask)
    with Engine(*endless) as engine:
        slow = engine.submit("Hi", **options)
        assert held.wait(PATIENCE)
        assert engine.submit("Hi", max_new_tokens=9).result(PATIENCE)[0].completion_tokens == 9 and not slow.done()
        may_end.set()
        assert [result.text for result in slow.result(PATIENCE)] == [result.text for result in expected]


@pytest.mark.parametrize("slow", [True, False])
@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError])
def test_a_mask_that_fails_ends_only_its_own_prompt(endless, monkeypatch, error, slow):
    real = Guide.mask
    monkeypatch.setattr("nanobatch.engine.workers.SLOW_MASK", -1 if slow else 99)
    monkeypatch.setattr(Guide, "mask", lambda self, at: (real if at == self.start else raising(error("no")))(self, at))
    with Engine(*endless) as engine:
        good, bad = engine.submit("Hi", max_new_tokens=50), engine.submit("Hi", regex="[a-z]{40}")
        assert good.result(PATIENCE)[0].completion_tokens == 50
        assert bad.result(PATIENCE)[0].error == "no" if error is ValueError else type(bad.exception(PATIENCE)) is error


def test_programs_share_their_steps(endless):
    async def program(engine, prompt):
        [choice] = await engine.agenerate(prompt, choices=["a", "b"])
        more = {"prompt_ids": choice.prompt_ids + choice.token_ids}
        return await engine.agenerate(more, max_new_tokens=20)

    async def main(engine):
        return await asyncio.gather(*(program(engine, prompt) for prompt in random_prompts([5] * 100)))

    with watching(endless[0]) as steps, Engine(*endless) as engine:
        assert [result.completion_tokens for [result] in run(main(engine))] == [20] * 100
    assert len(steps) < 100 * 21 / 5
