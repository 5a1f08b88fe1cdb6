"""Draw the pictures of walkthrough.md from real runs of gpt2: python docs/draw.py (needs matplotlib)"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.patches import Rectangle
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from constrain import FSM
from generate import generate_tokens
from kvcache import visible
from nanobatch import load
from nanobatch.decode.start import read_requests, start_task
from nanobatch.engine.scheduler import Scheduler
from nanobatch.kernels.bindings import PAGE
from nanobatch.request.reading import job_defaults

PROMPTS = ["Thank you", "One, two,", "Humans first walked on the Moon in"]
REGEX = r" \d{4} during Apollo \d\d"
FULL_STOP = 13  # gpt2's id for "."
NEW_TOKENS = 8
COLOURS = ["#f6c177", "#9ccfd8", "#c4a7e7"]  # one for each prompt, in every picture
PADDING, SHARED, FAINT = "#ececec", "#b5d99c", "#777777"
plt.rcParams.update({"font.size": 10, "axes.titlesize": 10, "axes.titlelocation": "left"})


def spelled(token):
    return tokenizer.decode([token]).replace(" ", "·").replace("\n", "\\n") or "EOS"


def cell(axes, x, y, colour, text="", note="", width=1.0, size=9):
    axes.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="white", linewidth=2))
    axes.text(x + width / 2, y + (0.38 if note else 0.5), text, ha="center", va="center", size=size)
    axes.text(x + width / 2, y + 0.75, note, ha="center", va="center", size=8, color="#444444")


def frame(axes, width, labels, top=0.0):
    """Make the axes a bare grid, with its first line at the top."""
    axes.set(xlim=(0, width), ylim=(len(labels), top), xticks=[])
    axes.set_yticks([y + 0.5 for y in range(len(labels))], labels)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def save(figure, name):
    path = Path(__file__).parent / "img" / f"{name}.png"
    figure.savefig(path, dpi=110, bbox_inches="tight")
    Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)


def root_steps(batch_size=None):
    """The ids and positions, each (B, T), that generate.py's loop gives the model in each step."""
    steps, prompts = [], [tokenizer.encode(prompt) for prompt in PROMPTS]
    batch_size = batch_size or len(prompts)

    def note(module, args, kwargs):
        steps.append((args[0], kwargs["positions"]))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        for start in range(0, len(prompts), batch_size):
            generate_tokens(model, prompts[start : start + batch_size], [FULL_STOP], NEW_TOKENS)
    return steps


def start_engine(prompts, batch_size):
    scheduler = Scheduler(model, batch_size, None)
    defaults = job_defaults(max_new_tokens=NEW_TOKENS, stop_token_ids=[FULL_STOP])
    tasks = [
        start_task(request, tokenizer, model.config) for request in read_requests(prompts, defaults, tokenizer, set())
    ]
    for task in tasks:
        scheduler.add(task)
    return scheduler, [task.rows[0] for task in tasks]


def draw_padding(ids, positions):
    figure, axes = plt.subplots(figsize=(8, 2.3))
    B, T = ids.shape
    for row in range(B):
        for x, (token, position) in enumerate(zip(ids[row].tolist(), positions[row].tolist(), strict=True)):
            colour, text = (COLOURS[row], spelled(token)) if position >= 0 else (PADDING, "pad")
            cell(axes, x, row, colour, text, f"position {position}", size=10)
    axes.add_patch(Rectangle((T - 1, 0), 1, B, fill=False, linewidth=1.5, clip_on=False))
    axes.text(T, -0.1, "only this column gets logits", ha="right")
    frame(axes, T, [f"row {row}" for row in range(B)], top=-0.3)
    save(figure, "padding")


def draw_mask(ids, positions):
    mask = visible(positions, positions, None)[:, 0]  # (B, T, T)
    figure, panels = plt.subplots(1, len(ids), figsize=(9.5, 3.4), layout="constrained")
    for row, axes in enumerate(panels):
        real = (positions[row] >= 0).tolist()
        names = [spelled(token) if is_real else "pad" for token, is_real in zip(ids[row].tolist(), real, strict=True)]
        for query, seen in enumerate(mask[row].tolist()):
            for key, sees in enumerate(seen):
                cell(axes, key, query, "#f7f7f7" if not sees else COLOURS[row] if real[query] else "#d4d4d4")
        frame(axes, len(names), names)
        axes.set_xticks([x + 0.5 for x in range(len(names))], names, rotation=90)
        axes.set(title=f"row {row}", aspect="equal")
    panels[0].set_ylabel("this token...")
    figure.supxlabel("...may see these", size=10)
    save(figure, "mask")


def draw_cache(steps):
    figure, axes = plt.subplots(figsize=(11.5, 2.2))
    x = 0
    for number, (ids, positions) in enumerate(steps, 1):
        axes.text(x + 0.05, -0.12, "step 1: the prompts" if number == 1 else f"step {number}", size=9)
        for tokens, places in zip(ids.T.tolist(), positions.T.tolist(), strict=True):
            for row, (token, position) in enumerate(zip(tokens, places, strict=True)):
                colour, text = (COLOURS[row], spelled(token)) if position >= 0 else (PADDING, "")
                cell(axes, x, row, colour, text, str(position), size=7.5)
            x += 1
        x += 0.2
    frame(axes, x, [f"row {row}" for row in range(len(PROMPTS))], top=-0.3)
    save(figure, "cache")


@torch.no_grad()
def draw_regex():
    fsm, prompt = FSM(REGEX, tokenizer.token_bytes, tokenizer.eos_ids), tokenizer.encode(PROMPTS[2])
    [output] = generate_tokens(model, [prompt], tokenizer.eos_ids, NEW_TOKENS, fsm=fsm)
    choices, state = [], fsm.start  # at each step: the text so far, the model's probabilities, and the mask
    for step, token in enumerate(output[:4]):
        probs = model(torch.tensor(prompt + output[:step]))[-1].softmax(-1)
        choices.append((tokenizer.decode(output[:step]), probs, torch.tensor(fsm.mask(state, len(probs)))))
        state = fsm.advance(state, token)
    choices = [choices[0], choices[-1]]
    figure, panels = plt.subplots(1, len(choices), figsize=(3.3 * len(choices), 2.9), layout="constrained")
    for axes, (text, probs, allowed) in zip(panels, choices, strict=True):
        shown = {*probs.topk(9).indices.tolist(), *(probs * allowed).topk(min(3, allowed.sum())).indices.tolist()}
        tokens = sorted(shown, key=lambda token: probs[token])
        colours = [COLOURS[2] if allowed[token] else "#cccccc" for token in tokens]
        bars = axes.barh([spelled(token) for token in tokens], probs[tokens], color=colours)
        chosen = (probs * allowed).argmax()
        notes = ["chosen" if token == chosen else "" if allowed[token] else "masked" for token in tokens]
        axes.bar_label(bars, notes, padding=3, size=8, color=FAINT)
        axes.set(title=f"…Moon in{text}\n{allowed.sum():,} of {len(allowed):,} tokens allowed")
        axes.set(xlabel="probability before the mask", xlim=(0, probs.max() * 1.3))
        axes.spines[["top", "right"]].set_visible(False)
    save(figure, "regex")


def draw_refill(slots=2):
    # A step is a list of slots, each holding (prompt's index, real tokens fed, padding fed) or None.
    plain, first = [], -slots
    for _, positions in root_steps(slots):
        first += slots * bool((positions == 0).any())  # a new batch begins
        real = (positions >= 0).sum(1).tolist()
        plain.append([(first + slot, n, positions.shape[1] - n) for slot, n in enumerate(real)])

    engine, occupants = [], [None] * slots
    scheduler, rows = start_engine(PROMPTS, slots)
    while scheduler.tasks:
        before = {row: (len(row.tokens), row.n_cached) for row in rows}
        scheduler.step()
        fed = {row.index: length - cached for row, (length, cached) in before.items() if len(row.tokens) > length}
        occupants = [index if index in fed else None for index in occupants]
        for index in sorted(set(fed) - set(occupants)):
            occupants[occupants.index(None)] = index
        engine.append([None if index is None else (index, fed[index], 0) for index in occupants])

    figure, panels = plt.subplots(2, figsize=(9, 3.7), layout="constrained", gridspec_kw={"hspace": 0.12})
    for axes, name, steps in zip(panels, ["generate.py", "the engine"], [plain, engine], strict=True):
        taken = [(x, y, *slot) for x, step in enumerate(steps) for y, slot in enumerate(step) if slot]
        for x, y, index, real, padding in taken:
            label = f"row {index}" if real else ""
            counts = " + ".join([str(real)] * bool(real) + [f"{padding} pad"] * bool(padding))
            cell(axes, x, y, COLOURS[index] if real else PADDING, label, counts)
        frame(axes, max(len(plain), len(engine)), [f"slot {slot}" for slot in range(slots)])
        axes.set_xticks([x + 0.5 for x in range(len(steps))], [f"step {x + 1}" for x in range(len(steps))], size=8)
        axes.set_title(f"{name}: {len(steps)} steps, {sum(real + padding for *_, real, padding in taken)} tokens fed")
    save(figure, "refill")


def draw_pages():
    preamble = (tokenizer.encode("Finish each of the sentences below.\n") * PAGE)[: 2 * PAGE + PAGE // 4]
    prompts = [{"prompt_ids": preamble + tokenizer.encode(prompt)} for prompt in PROMPTS]
    scheduler, rows = start_engine(prompts, len(prompts))
    while not all(row.n_cached >= row.n_prompt for row in rows):
        scheduler.step()
    tables = [scheduler.paged.tables[row] for row in rows]
    users = scheduler.paged.users[: max(map(max, tables)) + 2]  # up to the first of the spare pages

    figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 1.9), width_ratios=[3, len(users)], layout="constrained")
    for row, table in zip(rows, tables, strict=True):
        for place, page in enumerate(table):
            colour = SHARED if users[page] > 1 else COLOURS[row.index]
            cell(left, place, row.index, colour, f"page {page}")
            filled = min(PAGE, row.n_cached - place * PAGE)
            right.add_patch(Rectangle((page + 0.03, 2.5), 0.94, -2.5 * filled / PAGE, facecolor=colour))
    for page, count in enumerate(users):
        right.add_patch(Rectangle((page + 0.03, 0), 0.94, 2.5, facecolor=PADDING, zorder=0))
        right.text(page + 0.5, 0.4, f"{count} row{'s' * (count > 1)}" if count else "free", ha="center", size=9)
        right.text(page + 0.5, 2.9, f"page {page}", ha="center", size=9)
    frame(left, max(map(len, tables)), [f"row {row.index}" for row in rows])
    frame(right, len(users), [""] * len(rows))
    left.set_title("each row's table")
    right.set_title("the pages, how full they are, and how many rows use them")
    save(figure, "pages")


if __name__ == "__main__":
    model, tokenizer = load("openai-community/gpt2", device="cpu")
    steps = root_steps()
    draw_padding(*steps[0])
    draw_mask(*steps[0])
    draw_cache(steps)
    draw_regex()
    draw_refill()
    draw_pages()
