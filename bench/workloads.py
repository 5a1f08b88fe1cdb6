"""The seven jobs that speed is measured on. The questions are from GSM8K's test split (see gsm8k.json)."""

import json
from pathlib import Path

GPT2 = "openai-community/gpt2"
SMOLLM, SMOLLM_360M = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GSM8K = json.loads((Path(__file__).parent / "gsm8k.json").read_text(encoding="utf-8"))
QUESTIONS = GSM8K["questions"]

FIELDS = {
    "main_person": {"type": "string", "maxLength": 24},
    "topic": {"enum": ["money", "time", "distance", "food", "school", "other"]},
    "number_of_steps": {"type": "integer", "minimum": 1, "maximum": 9},
    "needs_multiplication": {"type": "boolean"},
    "needs_division": {"type": "boolean"},
    "mentions_percentages": {"type": "boolean"},
    "short_title": {"type": "string", "maxLength": 48},
}
SCHEMA = {"type": "object", "additionalProperties": False, "properties": FIELDS, "required": list(FIELDS)}


def asking(question, limit, history=(), **options):
    return {"messages": [*history, {"role": "user", "content": question}], "max_new_tokens": limit, **options}


def extracting(question):
    return asking(f"Describe this word problem as a JSON object.\n\n{question}", 192, json_schema=SCHEMA)


DUCKS = [
    {"prompt": f"{i} ducks are crossing the bridge, suddenly", "stop": ["."], "max_new_tokens": 50} for i in range(500)
]

OPENINGS = [
    "\n\n".join(["Here are four problems. Solve the last one.", *QUESTIONS[i : i + 4]]) for i in range(0, 64, 4)
]
NUMBERED = [f"Problem {number}. {question}" for number, question in enumerate(QUESTIONS[:64], 1)]
LONG = "\n\n".join([*NUMBERED, "Describe at length what these problems have in common."])
FOLLOW_UPS = ["Which numbers did you use?", "Say it again in one sentence.", "Is that your final answer?"]

WORKLOADS = {  # name -> model, prompts
    "ducks": (GPT2, DUCKS),
    "chat": (SMOLLM, [asking(question, 256) for question in QUESTIONS[:64]]),
    "fewshot": (SMOLLM, [asking(question, 48, GSM8K["shots"]) for question in QUESTIONS[64:112]]),
    "extract": (SMOLLM, [extracting(question) for question in QUESTIONS[112:]]),
    "turns": (SMOLLM, [asking(opening, 32) for opening in OPENINGS]),
    "long": (SMOLLM, [asking(LONG, 64)]),
    "single": (SMOLLM, [asking(question, 128) for question in QUESTIONS[:6]]),
}
# The jobs that llama.cpp runs, and its slots for each. They share no prefix, so fewshot would be unfair to it.
LLAMA_SLOTS = {"single": 1, "long": 1, "turns": 16, "chat": 64}


def play(workload, run, first=None, tokens=None):
    """All the texts of a job, given `run`: prompts -> texts. Most jobs are one call."""
    chats = [chat | {"max_new_tokens": tokens or chat["max_new_tokens"]} for chat in WORKLOADS[workload][1][:first]]
    if workload == "single":
        return [text for chat in chats for text in run([chat])]
    texts = answers = run(chats)
    for question in FOLLOW_UPS if workload == "turns" else []:
        so_far = (
            [*chat["messages"], {"role": "assistant", "content": a}] for chat, a in zip(chats, answers, strict=True)
        )
        chats = [asking(question, tokens or 32, history) for history in so_far]
        answers = run(chats)
        texts = texts + answers
    return texts
