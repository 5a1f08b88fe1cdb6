"""What the engine adds to the plain loop: less work, a memory budget, and concurrent callers."""

import asyncio
import itertools
import pkgutil
import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from scripted import both_loops, byte_by_byte, random_prompts, say, tokens, watching, with_eos
from tiny import EOS_ID

from nanobatch import Engine, generate, generate_batch
from nanobatch.engine.paged import PagedCache
from nanobatch.kernels.memory import free_host_memory, parse_size

TOKEN_BYTES = 512  # the tiny model's cache: 2 layers x keys and values x 2 heads x 16 channels x 4 bytes
PATIENCE = 30  # seconds; only a hang takes that long


@pytest.fixture
def endless(tiny):
    """A model that writes until its limit."""
    return tiny[0], with_eos(tiny[1])


@pytest.fixture
def cache_sizes(monkeypatch):
    sizes, resize = [], PagedCache.resize

    def noting(self, n_pages):
        resize(self, n_pages)
        sizes.append(sum(layer.nbytes for layer in self.layers))

    monkeypatch.setattr(PagedCache, "resize", noting)
    return sizes


class Gate:
    """Holds the engine in its second step, so that a test can act in mid-flight."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, steps):
        if len(steps) == 2:
            self.reached.set()
            assert self.opened.wait(PATIENCE)


def test_no_padding_is_computed_and_slots_are_refilled_at_once(endless):
    prompts = [p | {"max_new_tokens": n} for p, n in zip(random_prompts([3, 50, 9, 20]), (30, 10, 10, 10), strict=True)]
    with watching(endless[0]) as steps:
        generate(*endless, prompts, batch_size=2)
    assert sum(steps) == (3 + 50 + 9 + 20) + (60 - 4)
    assert len(steps) == 30


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_a_shared_prefix_is_computed_and_stored_once(endless, batch_size):
    prefix = random_prompts([200])[0]["prompt_ids"]
    prompts = [{"prompt_ids": prefix + [3 + i] * 5} for i in range(12)]
    with watching(endless[0]) as steps:
        results = generate(*endless, prompts, max_new_tokens=4, batch_size=batch_size, max_memory=1100 * TOKEN_BYTES)
    assert sum(steps) == 200 + 12 * (5 + 3)
    assert batch_size or steps[-1] >= 11  # they ran together, in less than half the memory of twelve prefixes
    assert results == generate_batch(*endless, prompts, max_new_tokens=4)


def test_samples_share_one_prefill(endless):
    with watching(endless[0]) as steps:
        generate(*endless, random_prompts([200]), n=16, temperature=1, max_new_tokens=1)
    assert sum(steps) == 200 + 15  # each further sample feeds the last token again, for its logits


def test_prompts_are_read_lazily(endless):
    counter = itertools.count()
    with Engine(*endless, batch_size=4) as engine:
        finished = engine.run((f"prompt {i}" for i in counter), max_new_tokens=3)
        assert len(list(itertools.islice(finished, 10))) == 10
        finished.close()
        assert next(counter) <= 10 + 2 * 4
        assert (engine.stats.running, engine.stats.waiting) == (0, 0)


def test_the_budget_holds_and_changes_no_text(endless, cache_sizes):
    prompts = random_prompts([5, 200, 20, 20, 60, 150, 3, 3, 90] * 2)
    expected = generate_batch(*endless, prompts, max_new_tokens=50)
    for positions in (256, 600):
        cache_sizes.clear()
        assert generate(*endless, prompts, max_new_tokens=50, max_memory=positions * TOKEN_BYTES) == expected
        assert max(cache_sizes) <= positions * TOKEN_BYTES


@pytest.mark.parametrize("litter", [torch.nan, torch.inf, -3e38])
def test_what_was_left_in_a_page_changes_no_text(endless, monkeypatch, litter):
    take = PagedCache.take

    def littering(self):
        is_new, page = len(self.users), take(self)
        for layer in self.layers if page == is_new else []:
            layer[page] = litter
        return page

    # Chunks short and long that end anywhere in a page: alone, behind a borrowed start, and behind a long prefix.
    starts = [prompt["prompt_ids"] for prompt in random_prompts([0, 25, 200])]
    ends = [prompt["prompt_ids"] for prompt in random_prompts([1, 9, 31, 32, 33, 38, 70])]
    prompts = [{"prompt_ids": start + [3 + i] + end} for start in starts for i, end in enumerate(ends)]
    expected = generate_batch(*endless, prompts, max_new_tokens=9)
    monkeypatch.setattr(PagedCache, "take", littering)
    for batch_size in (None, 5):
        assert generate(*endless, prompts, max_new_tokens=9, batch_size=batch_size) == expected


def test_a_row_that_cannot_fit_alone_fails_alone(endless):
    with pytest.warns(match="raise max_memory"):
        results = generate(*endless, random_prompts([5, 200, 120, 9]), max_new_tokens=20, max_memory=128 * TOKEN_BYTES)
    assert [result.finish_reason for result in results] == ["length", "error", "error", "length"]


@pytest.mark.parametrize("rule", ["random", "too many tokens", "first"])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_changes_no_result(tiny, rule, error):
    rows = [{}, {"temperature": 1, "n": 2}, {"num_beams": 2}, {"regex": r"a is \d+ or so"}, {}]
    prompts = [prompt | row for prompt, row in zip(random_prompts([5, 70, 20, 9, 100]), rows, strict=True)]
    expected, rng = generate(*tiny, prompts, max_new_tokens=15, seed=0), random.Random(1)

    def run_out(module, inputs):  # in the last block, when the other has written to the cache already
        calls.append(len(inputs[0]))
        if {"random": rng.random() < 0.2, "too many tokens": calls[-1] > 10, "first": len(calls) == 1}[rule]:
            raise error

    calls = []
    with tiny[0].blocks[1].register_forward_pre_hook(run_out), pytest.warns(match="out of memory"):
        assert tokens(generate(*tiny, prompts, max_new_tokens=15, seed=0)) == tokens(expected)


@pytest.mark.parametrize("where", ["sampling.filtered_probs", "beams.filtered_probs", "step.logprob_table"])
def test_running_out_of_memory_while_sampling_changes_no_result(endless, monkeypatch, where):
    rows = [{"n": 2, "logprobs": 0}, {"num_beams": 2}, {"regex": r"a is \d+ or so", "logprobs": 0}]
    prompts = [prompt | row for prompt, row in zip(random_prompts([5, 30, 9]), rows, strict=True)]
    options = {"max_new_tokens": 15, "temperature": 1, "seed": 0}
    where = f"nanobatch.decode.{where}"
    expected, real, calls = generate(*endless, prompts, **options), pkgutil.resolve_name(where), itertools.count()

    def sometimes(*arguments):
        if next(calls) in (0, 3, 4, 11, 30):
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(where, sometimes)
    with pytest.warns(match="out of memory"):
        results = generate(*endless, prompts, **options)
    assert tokens(results) == tokens(expected)
    assert results[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-4)


def test_a_row_that_always_runs_out_of_memory_fails_alone(endless, monkeypatch):
    prompts, resize = random_prompts([5, 200, 9, 30]), PagedCache.resize
    expected = generate(*endless, prompts, max_new_tokens=9)

    def small_machine(self, n_pages):
        if n_pages * self.page_bytes > 128 * TOKEN_BYTES:
            raise torch.OutOfMemoryError
        resize(self, n_pages)

    monkeypatch.setattr(PagedCache, "resize", small_machine)
    with pytest.warns(match="out of memory"):
        results = generate(*endless, prompts, max_new_tokens=9)
    assert "out of memory" in results.pop(1).error
    assert results == expected[:1] + expected[2:]


def test_sizes():
    sizes = [1000, 2e9, "500MB", "4GiB", "1.5 g", "64kib"]
    assert list(map(parse_size, sizes)) == [1000, 2 * 10**9, 5 * 10**8, 2**32, 15 * 10**8, 2**16]
    for bad in (0, -1, "lots", "4 GiBs", True, float("nan")):
        with pytest.raises(ValueError, match="max_memory"):
            parse_size(bad)


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8000 * 1024),
        ({"memory.max": "max", "memory.current": "9", "memory.stat": "inactive_file 1"}, 8000 * 1024),
        ({"a/memory.max": "5000", "a/memory.current": "3000", "a/memory.stat": "inactive_file 500"}, 2500),
        (
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "300",
                "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 100",
            },
            700,
        ),
    ],
)
def test_free_memory_heeds_container_limits(tmp_path, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemAvailable:   8000 kB", "proc/self/cgroup": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path) == free


def test_threads_streams_and_runs_share_one_engine(endless):
    prompts = random_prompts(range(1, 19))
    expected = [result.text for result in generate(*endless, prompts, max_new_tokens=20)]
    with Engine(*endless) as engine, ThreadPoolExecutor(18) as pool:
        ways = [
            lambda prompt: engine.submit(prompt, max_new_tokens=20).result(PATIENCE)[0].text,
            lambda prompt: "".join(engine.stream(prompt, max_new_tokens=20)),
            lambda prompt: next(engine.run([prompt], max_new_tokens=20))[0].text,
        ]
        assert list(pool.map(lambda i: ways[i % 3](prompts[i]), range(18), timeout=PATIENCE)) == expected
        stats = engine.stats
    assert (stats.rows, stats.tokens, stats.running, stats.waiting) == (18, 360, 0, 0) and stats.tokens_per_second > 0


def test_coroutines_join_the_running_batch_and_cancelling_frees_the_row(endless):
    gate, prompts = Gate(), random_prompts([4, 5, 6])

    async def main(engine):
        first = asyncio.ensure_future(engine.agenerate(prompts[0], max_new_tokens=200))
        assert await asyncio.to_thread(gate.reached.wait, PATIENCE)
        others = asyncio.gather(*(engine.agenerate(prompt, max_new_tokens=10) for prompt in prompts[1:]))
        first.cancel()
        await asyncio.wait([first])
        assert engine.stats.waiting == 2
        gate.opened.set()
        return await asyncio.wait_for(others, PATIENCE)

    with watching(endless[0], gate) as steps, Engine(*endless) as engine:
        results = asyncio.run(main(engine))
    assert steps == [4, 1, 11] + [2] * 9
    assert [tokens(own)[0] for own in results] == tokens(generate(*endless, prompts[1:], max_new_tokens=10))


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_an_exception_reaches_the_callers_in_its_batch_and_no_others(endless, error):
    gate = Gate()

    def fail_in_third_step(steps):
        gate(steps)
        if len(steps) == 3:
            raise error

    with watching(endless[0], fail_in_third_step), Engine(*endless, batch_size=2) as engine:
        futures = [engine.submit(prompt, max_new_tokens=9) for prompt in random_prompts([3, 4, 5])]
        gate.opened.set()
        assert [type(future.exception(PATIENCE)) for future in futures] == [error, error, type(None)]
        broken = engine.submit("Hi", logits_processor=lambda row, logits: 1 / 0)
        assert engine.submit("Hi", max_new_tokens=9).result(PATIENCE)[0].completion_tokens == 9
        assert isinstance(broken.exception(PATIENCE), ZeroDivisionError)


def test_closing_ends_every_future(endless):
    gate = Gate()
    with watching(endless[0], gate):
        engine = Engine(*endless, batch_size=1)
        futures = [engine.submit("Hi") for _ in range(4)]
        assert gate.reached.wait(PATIENCE) and futures[3].cancel()
        closer = threading.Thread(target=engine.close)
        closer.start()
        assert not wait(futures, PATIENCE).not_done
        gate.opened.set()
        closer.join(PATIENCE)
    assert not closer.is_alive()
    assert all("closed" in str(future.exception()) for future in futures[:3])
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit("Hi")


def test_leaving_the_with_block_finishes_what_was_submitted(endless):
    with Engine(*endless) as engine:
        futures = [engine.submit("Hi", n=2, temperature=1, max_new_tokens=30) for _ in range(3)]
    assert [len(future.result(0)) for future in futures] == [2, 2, 2]


def test_a_submitted_row_that_is_closed_early_warns(tiny):
    with pytest.warns(match="closed early"), Engine(*tiny) as engine:
        engine.submit("Hi", regex="[a-z]{9,}x", max_new_tokens=10, logits_processor=say(*byte_by_byte(tiny[1], "q")))


def test_callbacks_may_call_the_engine(endless):
    engine, later, closed = Engine(*endless), [], threading.Event()

    def submit_and_close(_):
        later.append(engine.submit("Hello"))
        engine.close()
        closed.set()

    engine.submit("Hi", max_new_tokens=50).add_done_callback(submit_and_close)
    assert closed.wait(PATIENCE) and later[0].done()


@pytest.mark.parametrize(
    ("said", "options", "pieces"),
    [
        ("a🦆b", {}, ["a", "🦆", "b"]),
        ("aENxENDb", {"stop": "END"}, ["a", "ENx"]),
        ("aEN", {"stop": "END"}, ["a", "EN"]),
        ("xabc", {"stop": ["abcd", "b"]}, ["x", "a"]),
        ("xaab", {"stop": ["b", "aab"]}, ["x"]),
        ("a🦆", {"max_new_tokens": 3}, ["a", "\ufffd"]),
    ],
)
def test_a_stream_gives_whole_characters_and_no_part_of_a_stop_string(tiny, said, options, pieces):
    script = say(*byte_by_byte(tiny[1], said), EOS_ID)
    with Engine(*tiny) as engine:
        assert list(engine.stream("Hi", logits_processor=script, **options)) == pieces


def test_streams_at_the_edges(endless):
    with watching(endless[0]) as steps, Engine(*endless) as engine:
        stream = engine.stream("Hi")
        next(stream)
        stream.close()
    assert len(steps) < 10
    with Engine(*endless) as engine:
        assert "".join(engine.stream("Hi", num_beams=2, max_new_tokens=9)) == (
            generate(*endless, "Hi", num_beams=2, max_new_tokens=9)[0].text
        )
        with pytest.raises(ValueError, match="context"):
            list(engine.stream("x" * 300))


@both_loops
def test_a_hook_on_the_model_finds_its_arguments_by_name(tiny, loop):
    calls = []
    with tiny[0].register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
        loop(*tiny, random_prompts([5]), max_new_tokens=1)
    assert set(calls[-1]) == {"positions", "attend", "keep"}
    assert calls[-1]["positions"].flatten().tolist() == [0, 1, 2, 3, 4]
