"""The harness's back end, held to the harness's own transformers back end on tiny models."""

import random
import re
import runpy
import sys
from functools import cache, partialmethod

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from stand_ins import ROOT
from tiny import CHAT_TEMPLATE, PAD, PAD_ID, WORDS, byte_level_tokenizer, save_tiny, sentencepiece_tokenizer

from nanobatch.serve.harness import NanobatchLM

WINDOW = 48
KINDS = {  # kind -> family, the name of its context length, its tokenizer
    "bytes": ("gpt2", "n_positions", byte_level_tokenizer),  # learned positions: one past the window would raise
    "sentencepiece": ("llama", "max_position_embeddings", sentencepiece_tokenizer),  # adds a BOS and a space
}


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    family, window, tokenizer = KINDS[request.param]
    sizes = {window: WINDOW, "vocab_size": tokenizer().get_vocab_size()}  # transformers would write spare ids
    return str(save_tiny(tmp_path_factory.mktemp("harness"), family, request.param, CHAT_TEMPLATE, **sizes))


@cache
def both(folder, **arguments):
    """hf gets no batches and no logits_cache, which can each change its answers: docs/harness.md says how."""
    reference = HFLM(folder, device="cpu", batch_size=1, logits_cache=False, **arguments)
    return NanobatchLM(folder, device="cpu", **arguments), reference


def asking(*requests):
    return [Instance("loglikelihood", {}, arguments, index) for index, arguments in enumerate(requests)]


def texts(count, longest, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices([*WORDS, "🦆", "."], k=draw.randint(1, longest))) + "?" for _ in range(count)]


ARGUMENTS = [{}, {"add_bos_token": True}, {"add_bos_token": False}, {"max_length": 20, "prefix_token_id": 7}]


@pytest.mark.parametrize("arguments", ARGUMENTS, ids=str)
def test_loglikelihood(folder, arguments):
    ours, theirs = both(folder, **arguments)
    pairs = [(context, " " + end) for context in texts(12, 70) for end in texts(2, 2, seed=1)]  # some are too long
    pairs += [("", "Hello there"), ("", "<s>Hello"), ("Hello \n", "yes"), ("a</s>b", " no")]
    pairs += [pairs[0], ("Hello", "?" * ours.max_length)]
    pairs += [] if "prefix_token_id" in arguments else [("<s>Hello", " there")]  # with one, hf would double the BOS
    got, expected = ours.loglikelihood(asking(*pairs)), theirs.loglikelihood(asking(*pairs))
    assert [score for score, _ in got] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]


def test_is_greedy_needs_every_token(folder):
    ours, theirs = both(folder)
    context = ours.tok_encode("Hello there")
    [written] = theirs.model.generate(torch.tensor([context]), min_new_tokens=3, max_new_tokens=3).tolist()
    first, second, third = written[len(context) :]
    given = [[first], [first, second, third], [first, second, third - 1], [first - 1, second, third]]
    requests = [(("", ""), context, ids) for ids in given]
    for lm in (ours, theirs):
        assert [greedy for _, greedy in lm._loglikelihood_tokens(requests)] == [True, True, False, False]


@pytest.mark.parametrize("arguments", ARGUMENTS, ids=str)
def test_rolling(folder, arguments):
    ours, theirs = both(folder, **arguments)
    around_the_window = ["?" * size for size in range(ours.max_length - 3, ours.max_length + 2)]
    requests = asking(*((text,) for text in [*texts(4, 150), *around_the_window, ""]))
    assert ours.loglikelihood_rolling(requests) == pytest.approx(theirs.loglikelihood_rolling(requests), abs=1e-3)


@pytest.mark.parametrize(
    "gen_kwargs",
    [
        {"max_gen_toks": 12},
        {"max_new_tokens": 12, "until": "e", "do_sample": False, "temperature": 1},
        {"max_gen_toks": 12, "until": ["th", "no", "o", "\n", "", "</s>"]},
        {"max_gen_toks": 8, "until": [], "repetition_penalty": 1.5},
        {"max_gen_toks": 4, "num_beams": 3},
    ],
    ids=str,
)
def test_generate_until(folder, gen_kwargs):
    ours, theirs = both(folder)
    contexts = [*texts(8, 60), "Hello ", "<s>Hello"]
    reference = gen_kwargs | (
        {"until": [stop for stop in gen_kwargs["until"] if stop]} if "until" in gen_kwargs else {}
    )
    expected = theirs.generate_until(asking(*((context, reference) for context in contexts)))
    assert ours.generate_until(asking(*((context, gen_kwargs) for context in contexts))) == expected
    assert len(set(expected)) > 3


def scripted(lm, ids):
    """gen_kwargs under which the model writes these ids, and then EOS."""

    def write(row, logits):
        return torch.where(torch.arange(len(logits)) == [*ids, lm.eot_token_id][len(row.tokens) - row.n_prompt], 1.0, 0)

    return {"logits_processor": write, "max_gen_toks": 30}


def test_a_special_token_stops_when_a_task_names_it(tiny):
    lm = NanobatchLM(*tiny)
    gen_kwargs = scripted(lm, [*lm.tok_encode("yes"), PAD_ID, *lm.tok_encode(" no")])
    assert lm.generate_until(asking(("a", gen_kwargs), ("a", gen_kwargs | {"until": [PAD]}))) == ["yes no", "yes"]


@pytest.mark.parametrize("marker", ["</think>", PAD_ID, str(PAD_ID), PAD])
def test_stop_strings_wait_for_the_end_of_the_reasoning(tiny, marker):
    lm = NanobatchLM(*tiny, think_end_token=marker)
    ids = lm.tok_encode(f"a.b{marker if marker == '</think>' else PAD}\n yes.no")
    assert lm.generate_until(asking(("a", scripted(lm, ids) | {"until": ["."]}))) == ["yes"]


@pytest.mark.parametrize(
    ("context", "written", "answer", "warning"),
    [
        ("a", "<think>3 or 5", "", "1 of 1 texts ended inside their reasoning"),
        ("a<think>\n", "3 or 5", "", "1 of 1 texts ended inside their reasoning"),
        ("a", "4", "4", "1 of 1 texts lack think_end_token"),
        ("a<think></think>\n", "4", "4", ""),
    ],
)
def test_reasoning_without_an_end_is_no_answer(tiny, caplog, context, written, answer, warning):
    lm = NanobatchLM(*tiny, think_end_token="</think>")
    assert lm.generate_until(asking((context, scripted(lm, lm.tok_encode(written))))) == [answer]
    assert warning in caplog.text and bool(warning) == ("texts" in caplog.text)


def test_choices_are_not_silently_scored_as_reasoning(tiny, caplog):
    with pytest.raises(ValueError, match="enable_thinking"):
        NanobatchLM(*tiny, enable_thinking=True, think_end_token="</think>").loglikelihood(asking(("a", " yes")))
    NanobatchLM(*tiny).loglikelihood(asking(("a<think>\n", "yes")))
    assert "scored as reasoning" in caplog.text


def test_a_greedy_task_skips_the_settings_for_sampling(tiny):
    greedy = {"max_gen_toks": 4, "do_sample": False}
    first, second = NanobatchLM(*tiny).generate_until(asking(("a", greedy), ("a", greedy | {"top_p": 0, "top_k": 0.0})))
    assert first == second


def test_samples_differ_and_follow_the_harness_seed(tiny):
    lm, requests = (
        NanobatchLM(*tiny),
        asking(*[("Hello", {"do_sample": True, "temperature": 1, "max_gen_toks": 8})] * 4),
    )

    def sample(seed):
        torch.manual_seed(seed)
        return lm.generate_until(requests)

    assert sample(1) == sample(1) != sample(2)
    assert len(set(sample(1))) == 4


def test_our_own_options_pass_through(tiny):
    [text] = NanobatchLM(*tiny).generate_until(asking(("12+12=", {"regex": "[0-9]{3}", "max_gen_toks": 8})))
    assert text.isdigit() and len(text) == 3


def test_chat_template(folder):
    ours, theirs = both(folder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    begun = [*chat, {"role": "assistant", "content": "The answer is"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert ours.apply_chat_template(begun, False) == theirs.apply_chat_template(begun, False)
    assert ours.chat_template(True) == theirs.chat_template(True)
    assert ours.tokenizer_name != NanobatchLM(folder, chat_template_args={"style": "terse"}).tokenizer_name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("chat", [False, True])
def test_local_tasks_get_the_same_figures(folder, chat):
    from datasets import Dataset
    from lm_eval import evaluate

    rows = [{"text": text, "label": index % 3} for index, text in enumerate(texts(9, 6))]
    shared = {"custom_dataset": lambda **_: {"test": Dataset.from_list(rows)}, "test_split": "test"}
    asks = {"doc_to_text": "{{text}}", "num_fewshot": 1, "fewshot_split": "test"}
    kinds = {
        "multiple_choice": asks | {"doc_to_choice": ["yes", "no", "there is"], "doc_to_target": "label"},
        "loglikelihood": asks | {"doc_to_target": " yes"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{text}}"},
        "generate_until": asks
        | {"doc_to_target": "yes", "gen_prefix": "So", "generation_kwargs": {"until": ["e"], "max_gen_toks": 6}},
    }

    def run(lm):
        tasks = [shared | config | {"task": kind, "output_type": kind} for kind, config in kinds.items()]
        loaded = TaskManager(include_defaults=False).load(tasks)
        for task in loaded["tasks"].values():
            task.set_fewshot_seed(0)
        return evaluate(lm, loaded, bootstrap_iters=0, apply_chat_template=chat, fewshot_as_multiturn=chat)

    ours, theirs = map(run, both(folder))
    for kind in kinds:
        figures = {name: value for name, value in theirs["results"][kind].items() if isinstance(value, float)}
        assert figures and {name: ours["results"][kind][name] for name in figures} == pytest.approx(figures, rel=1e-4)
    written = [[sample["resps"] for sample in run["samples"]["generate_until"]] for run in (ours, theirs)]
    assert written[0] == written[1]


def test_a_live_transformers_model(folder):
    by_name, theirs = both(folder)
    requests = asking(("Hello", " there"))
    assert NanobatchLM(theirs.model, theirs.tokenizer).loglikelihood(requests)[0] == pytest.approx(
        by_name.loglikelihood(requests)[0], abs=1e-3
    )


def test_answers_reach_the_cache_as_they_come(tiny, tmp_path):
    """The harness's own wrapper stores them only when a whole call has ended."""
    lm = NanobatchLM(*tiny, max_length=8)
    cache = CachingLM(lm, str(tmp_path / "cache.db")).dbdict
    requests = {
        "loglikelihood": ("Hello", " there"),
        "loglikelihood_rolling": ("several windows of text",),
        "generate_until": ("Hello", {"until": ["e"], "max_gen_toks": 4}),
    }
    for kind, arguments in requests.items():
        assert getattr(lm, kind)(asking(arguments)) == [cache[hash_args(kind, arguments)]]
    cache.close()


def test_empty_requests(tiny):
    lm = NanobatchLM(*tiny)
    assert lm.loglikelihood([]) == lm.loglikelihood_rolling([]) == lm.generate_until([]) == []
    assert lm.loglikelihood(asking(("Hello", ""))) == [(0, True)]
    assert lm.loglikelihood(asking((" ", "yes"))) == lm.loglikelihood(asking(("", " yes")))
    assert len(set(lm.generate_until(asking(("", {"max_gen_toks": 4}), ("<s>", {"max_gen_toks": 4}))))) == 1


@pytest.mark.parametrize(
    ("batch_size", "most", "expected"), [("auto", None, None), ("auto:4", 16, 16), ("8", None, 8), (2, 64, 2)]
)
def test_the_harness_spellings_of_arguments(tiny_folder, batch_size, most, expected):
    more = {"batch_size": batch_size, "max_batch_size": most, "device": "cuda:0"}  # its default device
    lm = NanobatchLM.create_from_arg_string(f"pretrained={tiny_folder},dtype=auto,trust_remote_code=True", more)
    assert lm.batch_size == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate_until(asking(("a", {"max_gen_toks": 256}))), "max_gen_toks=256 leaves no room"),
        (lambda lm: lm.generate_until(asking(("a", {"max_gen_toks": 1, "typical_p": 0.5}))), "typical_p"),
        (lambda lm: lm.generate_until(asking(("a", {"max_gen_toks": 1, "n": 2}))), "repeats"),
        (lambda lm: lm.generate_until(asking(("a", {"max_gen_toks": 1, "regex": "("}))), "request 0"),
        (lambda lm: lm.loglikelihood(asking(("a", "?" * 257))), "257 tokens"),
        (lambda lm: lm.loglikelihood(asking(("ye", "s"))), "no token of its own"),
        (lambda lm: lm.apply_chat_template([{"role": "user", "content": "a"}]), "no chat template"),
        (lambda lm: lm.chat_template("tool_use"), "tool_use"),
        (lambda lm: NanobatchLM(lm.model, lm.tokenizer, max_length=257), "context of 256"),
        (lambda lm: NanobatchLM(lm.model, lm.tokenizer, dtype="float16"), "to `load`"),
        (lambda lm: NanobatchLM(lm.model, lm.tokenizer, enable_thinking=True), "think_end_token"),
    ],
)
def test_refusals(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(NanobatchLM(*tiny))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_manuals_command_prints_the_figure_that_it_says(tmp_path, monkeypatch, capsys):
    manual = (ROOT / "docs/harness.md").read_text(encoding="utf-8").replace("\\\n", " ")
    module, *flags = re.search(r"^python -m (.*)", manual, re.MULTILINE)[1].split()
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", [module, *flags])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("lm_eval.api.registry.register_model", lambda name: lambda model: model)  # the import has
    without_own_tasks = partialmethod(TaskManager.__init__, include_defaults=False)  # they are thousands of files
    monkeypatch.setattr(TaskManager, "__init__", without_own_tasks)
    runpy.run_module(module, run_name="__main__")
    printed = capsys.readouterr().out
    accuracy = re.search(r"\|acc *\|. *\| *([\d.]+)", printed)[1]
    assert printed.startswith("nanobatch (") and f"an accuracy of {accuracy}." in manual


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_missing_harness_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    with pytest.raises(SystemExit, match=r"^[^\n]*pip install[^\n]*$"):
        runpy.run_module("nanobatch.serve.harness", run_name="__main__")
