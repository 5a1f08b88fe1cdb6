"""What the end of a step costs: one wait for the device, no bits from the batch, and work that grows with the rows."""

import copy
import itertools
import sys
import tracemalloc

import pytest
import torch
from torch.overrides import TorchFunctionMode

from nanobatch import generate, generate_batch
from nanobatch.decode.scoring import score_task
from nanobatch.decode.start import start_task
from nanobatch.decode.step import take_step
from nanobatch.decode.task import sharing
from nanobatch.engine.plain import Unshared
from nanobatch.engine.scheduler import Scheduler
from nanobatch.request.reading import job_defaults, make_request

NO_CACHE = Unshared()
OPTIONS = [
    {},
    {"temperature": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "logprobs": 3},
    {"temperature": 0.5, "top_p": 0.5, "logprobs": 0},
    {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {40: 2}, "min_tokens": 9, "logprobs": 1},
    {"regex": "name: [a-z]+ and [0-9]+", "max_new_tokens": 14, "logprobs": 2},
    {"reasoning_end": "So:", "max_reasoning_tokens": 2, "choices": ["yes", "no"], "logprobs": 0},
    {"choices": ["yes", "not", "not sure"], "logit_bias": {40: 2}},
    {"choices": ["yes", "not sure"], "rank_choices": True},
]
BEAMS = [{"num_beams": 3}, {"num_beams": 2, "temperature": 1, "top_p": 0.9, "regex": "[a-z]+ [0-9]+", "logprobs": 2}]


def tasks_for(pair, rows):
    defaults = job_defaults(seed=0, max_new_tokens=20)
    requests = [make_request({"prompt": "Hello"} | row, i, defaults) for i, row in enumerate(rows)]
    return [start_task(request, pair[1], pair[0].config) for request in requests]


def offers_of(tasks):
    """As the scheduler makes them: a row comes once for each position whose logits it needs."""
    return [(task, row) for task in tasks for row, end in task.work() for _ in range(row.next_logits_at, end)]


class OnAGpu(torch.Tensor):
    """A tensor that says that it is on no CPU. Whatever would make a GPU's caller wait is counted in `waits`."""

    waits = []
    is_cpu = property(lambda self: False)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero"):
            cls.waits.append(name)
            return function(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs or {})
        if name in ("__getitem__", "__setitem__"):  # by a list, which is copied over first, or by a mask
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                if isinstance(index, list) or getattr(index, "dtype", None) is torch.bool:
                    cls.waits.append(name)
        return super().__torch_function__(function, types, args, kwargs)


class Copies(TorchFunctionMode):
    """Counts copies to the device that block. What is made on the device, or sent there, is an OnAGpu."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        sent = name == "to" and type(args[0]) is torch.Tensor and any(isinstance(arg, torch.device) for arg in args)
        if (sent and not kwargs.get("non_blocking")) or (name in ("tensor", "as_tensor") and "device" in kwargs):
            OnAGpu.waits.append(name)
        value = function(*args, **kwargs)
        return value.as_subclass(OnAGpu) if sent or "device" in kwargs else value


@pytest.mark.parametrize("copies", [1, 4])
def test_a_step_waits_for_the_device_once(tiny, copies):
    engine = tasks_for(tiny, (OPTIONS + BEAMS) * copies)
    engine.append(score_task(engine[0].request, "a text to score", tiny[1], tiny[0].config))
    torch.manual_seed(0)

    def waits_of(step, n_rows):
        logits, OnAGpu.waits = torch.randn(n_rows, 448).as_subclass(OnAGpu), []
        with Copies():
            step(logits)
        return OnAGpu.waits

    while offers := offers_of(engine):
        assert waits_of(lambda logits: take_step(offers, logits, NO_CACHE), len(offers)) == ["tolist"]
    assert not any(result.error for task in engine for result in task.results())


@pytest.mark.cpu
def test_the_engine_adds_no_wait_of_its_own(tiny, monkeypatch):
    """The whole step as a GPU takes it: the plan, the pages, the model, attention, and then sampling."""
    monkeypatch.setattr("nanobatch.engine.runner.library", lambda: None)
    for module in ("runner", "attention"):
        monkeypatch.setattr(
            f"nanobatch.engine.{module}.to_device", lambda ids, _: torch.tensor(ids).as_subclass(OnAGpu)
        )
    scheduler, steps = Scheduler(tiny[0], batch_size=64, max_memory=2**24), set()
    scheduler.refresh()
    generate_batch(*tiny, "Hi", max_new_tokens=1)  # RoPE's frequencies go to the device once, and stay
    for task in tasks_for(tiny, (OPTIONS + BEAMS) * 2):
        scheduler.add(task)
    while scheduler.tasks:
        OnAGpu.waits = []
        with Copies():
            assert not any(scheduler.step().values())
        steps.add(tuple(OnAGpu.waits))
    assert steps - {()} == {("tolist",)}


def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(gpt2):
    def run(together, threads):
        tasks = tasks_for(gpt2, [row | {"max_new_tokens": 6} for row in OPTIONS[:4] * 3 + OPTIONS[4:] + BEAMS])
        torch.set_num_threads(threads)
        for batch in [tasks] if together else [[task] for task in tasks]:
            while offers := offers_of(batch):
                seeds = [hash((row.index, *row.tokens)) % 2**31 for _, row in offers]
                lines = [torch.randn(50257, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
                take_step(offers, (3 * torch.stack(lines)).bfloat16().float(), NO_CACHE)  # with many ties
        return [task.results() for task in tasks]

    threads = torch.get_num_threads()
    try:
        assert run(together=True, threads=2) == run(together=False, threads=1) == run(together=False, threads=2)
    finally:
        torch.set_num_threads(threads)


def test_forced_tokens_that_await_their_scores_change_no_draw(tiny):
    options = {"regex": "([a-z]{2} and then ){3}", "temperature": 1, "seed": 0, "n": 4}
    runs = [loop(*tiny, "Hi", logprobs=k, **options) for loop in (generate, generate_batch) for k in (None, 0)]
    assert len({tuple(result.text for result in run) for run in runs}) == 1 and not runs[0][0].error


def calls_for_each(count, run):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        run(count)
    finally:
        sys.setprofile(None)
    return next(calls) / count


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {"n": n, "temperature": 1, "max_new_tokens": 2, "logprobs": 2},
        lambda n: {"n": n, "temperature": 1, "max_new_tokens": 2},
        lambda n: {
            "choices": ["".join("QXZJKVWYFG"[int(d)] for d in f"{i:03}") for i in range(n)],
            "rank_choices": True,
        },
    ],
)
def test_a_row_among_ten_times_as_many_is_no_more_work(tiny, options):
    def run(count):
        (task,) = tasks_for(tiny, [options(count)])
        while not task.done:
            offers = [(task, row) for row, _ in itertools.islice(task.work(), 16)]
            take_step(offers, torch.zeros(len(offers), 448), NO_CACHE)
        assert not any(result.error for result in task.results())

    run(10)
    assert calls_for_each(1000, run) < 1.1 * calls_for_each(100, run)


def test_samples_share_their_prompt(tiny):
    def peak(length):
        tracemalloc.start()
        try:
            results = generate(*tiny, "z" * length, n=300, temperature=1, max_new_tokens=1, batch_size=4)
            assert len(results[-1].prompt_ids) == length
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(20)
    assert peak(240) - peak(20) < 300 * 220  # less than a byte for each token of each sample


def test_shared_tokens_behave_as_a_list():
    tokens, plain = sharing([1, 2, 3], [4]), [1, 2, 3, 4, 5, 6]
    before = copy.copy(tokens)
    tokens += [5]
    tokens.append(6)
    places = [None, *range(-8, 8)]
    assert all(tokens[a:b:step] == plain[a:b:step] for a in places for b in places for step in (None, 2, -1))
    assert [tokens[i] for i in range(-6, 6)] == plain * 2 == tokens + plain and tokens == plain and before == plain[:4]
    assert torch.tensor(tokens).tolist() == plain and 4 in tokens and tokens.count(2) == 1
    with pytest.raises(IndexError):
        tokens[6]
