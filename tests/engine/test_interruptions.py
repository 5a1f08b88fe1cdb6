"""Engines under threads that share a model, inference mode, forks and Ctrl-C."""

import copy
import inspect
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from scripted import random_prompts, tokens, with_eos
from tiny import DEVICE, save_tiny, tiny_reference

from nanobatch import Engine, generate, load

ROOT = Path(__file__).parents[2]
PATIENCE = 30  # seconds; only a hang takes that long
PROMPTS, OPTIONS = random_prompts([5, 40]), {"max_new_tokens": 3, "logprobs": 0}


@pytest.fixture
def endless(tiny):
    return tiny[0], with_eos(tiny[1])


def test_an_engine_works_inside_and_outside_inference_mode(endless):
    expected = tokens(generate(*endless, PROMPTS[1], repetition_penalty=2, **OPTIONS))
    with Engine(*endless) as engine:
        for mode in True, False, True:
            with torch.inference_mode(mode):
                assert tokens(next(engine.run(PROMPTS[1:], repetition_penalty=2, **OPTIONS))) == expected


def test_a_deep_copy_has_the_same_bits(tiny, tmp_path):
    tiny_reference("gpt2").save_pretrained(tmp_path)
    model, tokenizer = load(tmp_path, DEVICE, tokenizer=tiny[1])
    assert generate(copy.deepcopy(model), tokenizer, PROMPTS, **OPTIONS) == generate(
        model, tokenizer, PROMPTS, **OPTIONS
    )


def test_threads_share_a_transformers_model(tiny):
    live = tiny_reference("olmo2", attention_dropout=0.5).to(DEVICE).train()

    def call(number=0):
        hooks = {0: lambda *_: None} if number % 3 else None
        return generate(*load(live, tokenizer=tiny[1]), PROMPTS, hooks=hooks, quiet=True, **OPTIONS)

    alone, interval = call(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(call, range(15))) == [alone] * 15
    finally:
        sys.setswitchinterval(interval)


def interrupted(action, nth, files):
    """Raise KeyboardInterrupt at the nth place in these files where Python may act on a signal. Gives those passed."""
    passed, paths = [], {str(ROOT / "nanobatch" / file) for file in files}

    def strike(frame, event, _):
        is_place = event == "c_return" or (event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR)
        if is_place and frame.f_code.co_filename in paths:
            passed.append((frame.f_code, frame.f_lasti))
            if len(passed) - 1 == nth:
                raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(strike)
            action()
        finally:
            sys.setprofile(None)
    return passed


def first_and_last(passed):
    """When each place is passed for the first time, and for the last."""
    times = list(enumerate(passed))
    return sorted({nth for order in (times, times[::-1]) for nth in {place: nth for nth, place in order}.values()})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # where it strikes a dying generator
@pytest.mark.parametrize("files", [["stepper", "workers"], ["scheduler", "paged", "prefix_cache"]], ids=" ".join)
def test_ctrl_c_anywhere_leaves_the_engine_usable(endless, files):
    expected = tokens(generate(*endless, PROMPTS, **OPTIONS))
    text, interval = generate(*endless, "Hi", max_new_tokens=2)[0].text, sys.getswitchinterval()

    def strike(nth):
        engine = Engine(*endless)
        bystander = engine._stepper.enqueue(engine._start_one("Hi", {"max_new_tokens": 2}), engine._stepper.wakeup)
        passed = interrupted(lambda: list(engine.run(PROMPTS, **OPTIONS)), nth, [f"engine/{f}.py" for f in files])
        futures = [engine.submit(prompt, **OPTIONS) for prompt in PROMPTS]
        assert [future.result(PATIENCE)[0].token_ids for future in futures] == expected, nth
        assert "KeyboardInterrupt" in str(bystander.exception(PATIENCE)) or bystander.result()[0].text == text
        engine.close()
        return passed

    moments = first_and_last(strike(None))
    for nth in moments:
        strike(nth)
    assert len(moments) > 50 and sys.getswitchinterval() == interval


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_leaves_a_transformers_model_as_it_was(tiny):
    live = tiny_reference("olmo2").to(DEVICE).train()
    with Engine(*load(live, tokenizer=tiny[1])) as engine:
        strike = partial(interrupted, lambda: list(engine.run("Hi", max_new_tokens=1)), files=["checkpoint/bridge.py"])
        strike(None)  # the first run does more than the later ones
        for nth in first_and_last(strike(None)):
            strike(nth)
            assert live.config._attn_implementation == "sdpa"
            assert all(module.training and "forward" not in vars(module) for module in live.modules())
        assert nth > 20 and engine.submit("Hi", max_new_tokens=1).result(PATIENCE)


FORK = """
import os, signal, sys, threading
import torch
from nanobatch import Engine, generate, load

torch.set_num_threads(2)
pair = load(sys.argv[1], "cpu")
options = dict(max_new_tokens=4, logprobs=0, ignore_eos=True)
expected = generate(*pair, "Hi " * 50, **options)[0].logprobs
engine, in_step, may_go_on = Engine(*pair), threading.Event(), threading.Event()

def hold(row, logits):
    in_step.set()
    may_go_on.wait()
    return logits

under_way = engine.submit("Hi", logits_processor=hold, **options)
in_step.wait()
if os.fork() == 0:
    signal.alarm(30)
    assert engine.submit("Hi " * 50, **options).result()[0].logprobs == expected
    assert next(engine.run("Hi " * 50, **options))[0].logprobs == expected
    assert generate(*pair, "Hi " * 50, **options)[0].logprobs == expected
    assert "fork" in str(under_way.exception())
    engine.close()
    os._exit(0)
may_go_on.set()
assert under_way.result()[0].completion_tokens == 4
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_in_mid_step_can_use_the_engine(tmp_path):
    folder = save_tiny(tmp_path, hidden_size=256, intermediate_size=1024)  # wide enough for PyTorch to use its threads
    done = subprocess.run([sys.executable, "-c", FORK, folder], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_prompt_in_a_long_queue_costs_no_more_than_in_a_short_one(endless):
    def calls_for_each(count):
        calls, all_there = itertools.count(), threading.Event()
        threading.setprofile(lambda *_: next(calls))
        try:
            with Engine(*endless, batch_size=1) as engine:
                engine.submit("Hi", max_new_tokens=1, logits_processor=lambda _, logits: all_there.wait() and logits)
                futures = [engine.submit("Hi", max_new_tokens=2) for _ in range(count)]
                all_there.set()
        finally:
            threading.setprofile(None)
        assert all(future.result() for future in futures)
        return next(calls) / count

    assert calls_for_each(300) < 1.1 * calls_for_each(30)
