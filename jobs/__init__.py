"""The command line and long jobs: a file of prompts in, a file of results out.

cli.py       the command, from its flags to its exit status. Start here
flags.py     its flags; row_flags.py has those that a row can set too
to_file.py   a job with --output: starting, resuming and retrying it
job.py       running a job's rows on a backend; backend.py makes one from a model
results.py   a result as a line of JSON
messages.py  what goes to stderr; terminal.py is for stdout

inputs/      files in: from bytes to Requests
journal/     results saved as they finish, which gives order, --resume and several ranks
outputs/     files out: JSON Lines or a table
"""
