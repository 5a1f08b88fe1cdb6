"""Prefix caching and speculation: less work, and the same bits."""

import copy
import random
from collections import Counter

import pytest
from builds import built_for, needs_kernels, threads
from scripted import random_prompts, say, tokens, with_eos

from nanobatch import Engine, generate, generate_batch, load
from nanobatch.engine.paged import SCRAP_PAGES
from nanobatch.engine.scheduler import Scheduler

TOKEN_BYTES = 512  # of the tiny model's cache


@pytest.fixture
def endless(tiny):
    return tiny[0], with_eos(tiny[1])


def ask(engine, ids, **options):
    return next(engine.run([{"prompt_ids": ids}], **{"max_new_tokens": 5} | options))[0]


@pytest.mark.parametrize("build", ["native", "pytorch"])
def test_a_chats_next_turn_computes_only_what_is_new(endless, build):
    ids = random_prompts([70])[0]["prompt_ids"]
    with built_for(build), Engine(*endless) as engine:
        first = ask(engine, ids)
        longer = ids + first.token_ids + [5, 6, 7]
        second, again, branch = ask(engine, longer), ask(engine, ids), ask(engine, ids[:41] + [251] * 9)
        unlike = ask(engine, [251, *ids[1:]])
    assert [result.cached_tokens for result in (first, second, again, branch, unlike)] == [0, 74, 69, 41, 0]
    assert again.token_ids == first.token_ids
    assert second.token_ids == generate_batch(*endless, {"prompt_ids": longer}, max_new_tokens=5)[0].token_ids


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(endless):
    a, b, c = (prompt["prompt_ids"] for prompt in random_prompts([64, 64, 32]))
    for order, expected in ((a, b, c, a), [0, 0, 0, 32]), ((a, b, a, c, a), [0, 0, 63, 0, 63]):
        with Engine(*endless, max_memory=4 * 32 * TOKEN_BYTES) as engine:
            assert [ask(engine, ids, max_new_tokens=1).cached_tokens for ids in order] == expected


def test_old_prefixes_do_not_make_the_cache_grow_without_end(endless, monkeypatch):
    new_cache = Scheduler.new_cache

    def small(self, runner):
        paged = new_cache(self, runner)
        paged.ample_pages = 40
        return paged

    monkeypatch.setattr(Scheduler, "new_cache", small)
    with Engine(*endless, batch_size=2) as engine:
        assert len(list(engine.run(random_prompts([40] * 200), max_new_tokens=3))) == 200
        assert len(engine._scheduler.paged.users) == 40


def test_texts_shorter_than_a_page_are_not_worth_more_memory(endless):
    for length, pages in (10, SCRAP_PAGES), (40, 200):
        prompts = random_prompts([length] * 100)
        with Engine(*endless, batch_size=2) as engine:
            assert len(list(engine.run(prompts, max_new_tokens=3))) == 100
            assert len(engine._scheduler.paged.users) == pages
            assert ask(engine, prompts[-10]["prompt_ids"]).cached_tokens == length - 1


def check_books(paged):
    """Every page is held, idle or free; and the tree's pages all hang from its root."""
    held = Counter(page for table in paged.tables.values() for page in table)
    assert all(paged.users[page] == held[page] for page in range(len(paged.users)))
    assert sorted([*held, *paged.idle, *paged.free]) == list(range(len(paged.users)))
    assert len(paged.users) <= paged.max_pages and not set(paged.free) & set(paged.tree.places)
    assert all(parent == -1 or paged.tree.length(parent) == 32 for parent, _ in paged.tree.places.values())


@needs_kernels
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("seed", range(2))
def test_results_are_the_same_bits_whatever_the_batch_the_threads_and_the_cache(
    tiny_folder, monkeypatch, quantize, seed
):
    rng, (model, tokenizer) = random.Random(seed), load(tiny_folder, device="cpu", quantize=quantize)
    stems = [prompt["prompt_ids"] for prompt in random_prompts([100, 100], seed)]
    kinds = [{}, {}, {"temperature": 1, "top_p": 0.9, "n": 2}, {"num_beams": 3}, {"regex": r"( the| a is \d)+ or so"}]
    prompts = [
        {"prompt_ids": rng.choice(stems)[: rng.randint(1, 100)] + rng.choices([7, 8], k=rng.choice([0, 1, 30]))}
        | {"max_new_tokens": rng.randint(12, 50), "seed": rng.randrange(3), "logprobs": 2} | rng.choice(kinds)
        for _ in range(20)
    ]  # fmt: skip
    plan = Scheduler.plan
    monkeypatch.setattr(Scheduler, "plan", lambda self: (plan(self), check_books(self.paged))[0])
    expected = generate(model, tokenizer, prompts)
    assert all(result.error is None for result in expected)
    for count, batch_size, pages in (1, 1, 999), (3, 4, 7), (2, 64, 20):
        with threads(count), Engine(model, tokenizer, batch_size, pages * 32 * TOKEN_BYTES) as engine:
            engine._scheduler.step_tokens = rng.choice([7, 50, 512])
            for _ in "cold", "warm":
                results = [result for own in engine.run(prompts) for result in own]
                assert sorted(results, key=lambda result: result.index) == expected
            assert not engine._scheduler.paged.tables


@needs_kernels
def test_a_row_that_quotes_its_prompt_takes_fewer_steps_and_gets_the_same_bits(endless, monkeypatch):
    model, ids, plan = copy.deepcopy(endless[0]).cpu(), random_prompts([100])[0]["prompt_ids"], Scheduler.plan
    steps = []
    monkeypatch.setattr(Scheduler, "plan", lambda self: steps.append(0) or plan(self))
    options = {"max_new_tokens": 80, "logprobs": 1, "logits_processor": say(*ids[:40], 251, *ids[50:])}
    guessing = generate(model, endless[1], {"prompt_ids": ids}, **options)
    assert len(steps) < 30 and tokens(guessing) == [[*ids[:40], 251, *ids[50:89]]]
    with model.embed.register_forward_pre_hook(lambda *_: None):  # a hook sees no guesses
        steps.clear()
        assert generate(model, endless[1], {"prompt_ids": ids}, **options) == guessing and len(steps) == 80


@needs_kernels
def test_a_real_model_is_batch_invariant(smollm):
    if smollm[0].device.type != "cpu":
        pytest.skip("the promise is for a CPU")
    prompts = ["The capital of France is", "one two three one two three one two", "Dear Sir, " * 20]
    options = {"max_new_tokens": 12, "logprobs": 3, "chat": False}
    with threads(1):
        alone = generate(*smollm, prompts, batch_size=1, **options)
    assert generate(*smollm, prompts, **options) == alone
