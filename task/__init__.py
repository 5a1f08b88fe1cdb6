"""A prompt's rows, from their start to their results.

start.py      from a user's prompts to tasks
prompts.py    the ids that the model sees
messages.py   messages in the form that a chat template needs
chats.py      conversations: cutting them to fit, and what their template leaves out
healing.py    token healing, where a prompt meets the new text
guides.py     a constraint's Guide, shared by its rows
calls.py      the format of a tool call, learnt from the chat template
rows.py       Task, which is all that a loop knows of a prompt; its plain kind has a row for each sample
scoring.py    scores of given text, and ranked choices
beams.py      beam search
step.py       a step's logits to all these, with one wait for the device
answers.py    the checked value of a JSON answer
"""

from request import as_many
from row import Row
from task.guides import cached_guide, guide_for
from task.prompts import Prompt, checked_ids, encode_prompt, shorten
from task.rows import Task, writing_row
from task.scoring import choice_rows, rank, score_task, score_tasks, scoring_row
from task.start import check_batch_size, check_job, read_requests, start_task
from task.step import take_step

FullRow = Row  # a released name

__all__ = [
    "FullRow", "Prompt", "Task", "as_many", "cached_guide", "check_batch_size", "check_job", "checked_ids",
    "choice_rows", "encode_prompt", "guide_for", "rank", "read_requests", "score_task", "score_tasks", "scoring_row",
    "shorten", "start_task", "take_step", "writing_row",
]  # fmt: skip
