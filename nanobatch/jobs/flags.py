"""The command's flags, and the checks that they go together."""

import argparse
import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from nanobatch.engine.edits import script_defines
from nanobatch.jobs.inputs.formats import FORMATS
from nanobatch.jobs.outputs.output import OUTPUT_FORMATS
from nanobatch.jobs.row_flags import JSON_FLAGS, add_row_flags, as_number, as_utf8, flag_of, load_template, row_options
from nanobatch.request.reading import near_miss
from nanobatch.request.rules import whole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVE_FLAGS = ("save", "model", "revision", "adapter", "device", "dtype", "quantize", "overwrite", "quiet")
INPUTS = ".txt (a prompt a line), .jsonl, .json, .csv, .tsv, .xlsx, .parquet or an OpenAI batch file; .gz too"
DESCRIPTION = """\
Complete many prompts at once with a language model.

A row of JSON or of a table can set any flag under "prompt and length", "decoding" and
"constraints" for itself: {"prompt": "2+2=", "regex": "[0-9]+", "max_new_tokens": 5}"""
EXAMPLES = r"""examples:
  %(prog)s --prompt "Why is the sky blue?"
  %(prog)s --model openai-community/gpt2 --prompts starts.txt --temperature 0.8 --stop '\n'
  %(prog)s --prompts reviews.csv --template 'Review: {text}\nMood:' --choices good bad
  %(prog)s --prompts mails.jsonl --json-schema order.json --output orders.jsonl --resume
  %(prog)s --prompts mails.xlsx --json-schema order.json --output orders.csv --limit 20
  %(prog)s --prompts mails.xlsx --json-schema order.json --output orders.csv --retry --max-tokens 900
  %(prog)s serve --help

exit status:
  0 every row has its result, 1 some rows failed, 2 the job could not start or go on"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line like any other fault, and not a screen of usage."""
        raise ValueError(f"{message.removeprefix('argument ')}; see --help")


def make_parser() -> Parser:
    parser = Parser(
        usage="%(prog)s (--prompts FILE | --prompt TEXT) [--model NAME] [--output FILE] [options]\n"
        "       %(prog)s --save FOLDER [--model NAME] [--quantize KIND] [--adapter NAME]\n"
        "       %(prog)s serve [--model NAME] [--port N]    speaks OpenAI's protocol",
        description=DESCRIPTION,
        epilog=EXAMPLES,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30),
        allow_abbrev=False,
    )
    add = parser.add_argument_group("input").add_argument
    add("--prompts", metavar="FILE", help=f"{INPUTS}; - reads stdin")
    add("--prompt", metavar="TEXT", type=as_utf8, action="append", help="one prompt; on a terminal the answer streams")
    add("--template", metavar="TEXT|FILE", help="make each prompt by filling in {column} from its row")
    add("--format", metavar="KIND", choices=FORMATS, help=f"read FILE as {', '.join(FORMATS)}, whatever its name")
    add("--sheet", metavar="NAME", type=as_utf8, help="the sheet of a workbook to read (default: the table's)")
    add("--encoding", metavar="NAME", type=as_encoding, help="of FILE, if not Unicode; Western Excel's CSV is cp1252")
    add("--no-header", action="store_true", help="the table's first line is a row, and its columns are {1}, {2}, ...")
    add("--limit", metavar="N", type=as_number(whole(1)), help="try the job on its first N rows")

    add = parser.add_argument_group("output").add_argument
    add("--output", metavar="FILE", help="JSON Lines, or a .csv, .xlsx or .parquet table (default: stdout)")
    add("--output-format", metavar="KIND", choices=OUTPUT_FORMATS, help="jsonl, csv, xlsx or parquet, by any name")
    add("--resume", action="store_true", help="keep the results that --output has, and run the other rows")
    add("--retry", action="store_true", help="the same, and run failed and cut rows again, under the flags now given")
    add(
        "--overwrite",
        action="store_true",
        help="start afresh, and replace --output or --save once the new one is whole",
    )
    add("--quiet", action="store_true", help="no progress bar, notes or summary; warnings still show")

    add = add_model_flags(parser).add_argument
    add("--plain", action="store_true", help="use the short, slow loop generate_batch instead of the engine")
    add("--save", metavar="FOLDER", help="write the model as loaded, with its --quantize and --adapter")
    # generate.py acts on this one before the parser runs.
    add("--reference", action="store_true", help="run the five root files alone; --reference --help has their flags")

    add_row_flags(parser)
    return parser


def add_model_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """`serve` has these too."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", metavar="NAME", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a model on the Hub")
    add("--adapter", metavar="NAME", help="a PEFT LoRA to merge into the weights: a Hub name or a folder")
    add("--device", help="cpu, cuda, mps, or cuda:0,cuda:1 to split the layers (default: cuda where present)")
    add("--dtype", help="float32, bfloat16 or float16 (default: the checkpoint's; on a CPU, int16 or float32)")
    add("--quantize", metavar="KIND", help="int16 for speed; int8 or int4 for less memory, and slightly other text")
    add("--batch-size", metavar="N", type=as_number(whole(1)), help="most rows at once (default: while it adds speed)")
    add("--max-memory", metavar="SIZE", help="budget for the cache, such as 4GiB (default: from what is free)")
    return group


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    """The flags, with those of rows gathered in `options`. ValueError for any that are wrong, alone or together."""
    parser = make_parser()
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        known = list(map(flag_of, vars(flags)))
        meant = near_miss(unknown[0].partition("=")[0].lstrip("-"))  # which knows other libraries' names too
        close = [flag_of(meant)] if meant else difflib.get_close_matches(unknown[0].partition("=")[0], known, n=1)
        if not unknown[0].startswith("-"):
            parser.error(f"{unknown[0]!r} belongs to no flag; put text in quotes, and a file after --prompts")
        if script_defines(unknown[0].partition("=")[0]):
            parser.error(f"{unknown[0]} is a flag of generate.py's own loop; add --reference to run that")
        parser.error(f"there is no flag {unknown[0]}" + (f" (did you mean {close[0]}?)" if close else ""))
    if flags.save is not None:
        check_save(parser, flags)
    if (flags.prompts is None) == (flags.prompt is None) and (flags.prompt or flags.save is None):
        parser.error("give either --prompts FILE or --prompt TEXT")
    if flags.prompts is None and (flags.sheet is not None or flags.encoding or flags.no_header):
        parser.error("--sheet, --encoding and --no-header are for a file in --prompts")
    keeping = "--retry" if flags.retry else "--resume" if flags.resume else None
    if keeping and flags.overwrite:
        parser.error(f"{keeping} keeps earlier results and --overwrite drops them; give only one")
    if flags.plain and (flags.num_beams or 1) > 1:
        parser.error("the plain loop has no beam search; leave out --plain or --num-beams")
    if flags.output is not None:
        inputs = [getattr(flags, name) for name in ("prompts", "template", "grammar", *JSON_FLAGS)]
        flags.output_name, flags.output = flags.output, checked_output(flags.output, inputs)
    if flags.output is None and flags.output_format not in (None, "jsonl"):
        parser.error(f"--output-format {flags.output_format} writes a file; name it with --output")
    if flags.output is None and (keeping or (flags.overwrite and flags.save is None)):
        parser.error(f"{keeping or '--overwrite'} acts on a file of results; name it with --output")
    flags.options = row_options(flags)
    if flags.template is not None:
        flags.template = load_template(flags.template)
    return flags


def as_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"must be an encoding such as cp1252 or shift_jis, not {name!r}") from None
    return name


def check_save(parser: Parser, flags: argparse.Namespace) -> None:
    if not flags.save or os.path.isfile(os.path.expanduser(flags.save)):
        parser.error(f"--save needs the name of a folder, not {flags.save!r}")
    given = [name for name, value in vars(flags).items() if value is not parser.get_default(name)]
    unused = [name for name in given if name not in SAVE_FLAGS]
    if unused and flags.prompts is None and flags.prompt is None:
        parser.error(f"{flag_of(unused[0])} does nothing for --save; add --prompts FILE, or leave it out")


def checked_output(name: str, inputs: list[str | None]) -> Path | None:
    """Where the results go; None for stdout."""
    if name == "-":
        return None
    path = Path(os.path.realpath(os.path.expanduser(name)))  # write through a link, instead of replacing it
    if name.endswith(os.sep) or (os.path.exists(name or ".") and not path.is_file()):
        raise ValueError(f"--output {name} is not a regular file; name one, or leave --output out to write to stdout")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent} for --output; make it first")
    for source in filter(None, inputs):
        with suppress(OSError):  # one of the two is no file
            if path.samefile("/dev/stdin" if source == "-" else source):
                raise ValueError(f"--output {name} is also an input of this job; choose another name")
    return path
