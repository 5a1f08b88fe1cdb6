"""examples/programs.py: its steps share batches, compute no prefix again, and write what they would alone."""

import asyncio
import runpy

import pytest
from stand_ins import ROOT, SMOLLM, load_stand_in

from nanobatch import Engine

example = runpy.run_path(str(ROOT / "examples/programs.py"))


class Recording(Engine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.results = []

    async def agenerate(self, prompt, **options):
        results = await super().agenerate(prompt, **options | {"max_new_tokens": 6})  # a random network never stops
        self.results += results
        return results


@pytest.fixture(scope="module")
def run():
    """Forty programs' reports, the results of their steps, and the tokens that each forward pass was fed."""
    model, tokenizer = load_stand_in(SMOLLM)
    fed = []
    with (
        # Under any other hook the cache is emptied whenever the engine is idle, which depends on the threads' timing.
        model.embed.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel())),
        Recording(model, tokenizer) as engine,
    ):
        reports = asyncio.run(example["triage_all"](engine, example["REVIEWS"][::5]))
    return reports, engine.results, fed


def test_steps_share_batches(run):
    _, results, fed = run
    assert len(results) == 4 * 40
    assert len(fed) < len(results) / 2  # one after another, each step would take a pass for each of its tokens


def test_no_prefix_is_computed_again(run):
    _, results, fed = run
    texts = [tuple(result.prompt_ids + result.token_ids[:-1]) for result in results]
    new = len({text[:end] for text in texts for end in range(1, len(text) + 1)})
    assert sum(fed) <= 1.15 * new
    assert sum(map(len, texts)) > 3 * new  # so that it takes a cache to pass


def test_a_program_writes_the_same_alone(run):
    reports, _, _ = run
    for report in reports[::19]:
        with Recording(*load_stand_in(SMOLLM)) as engine:
            assert asyncio.run(example["triage"](engine, report["review"])) == report
