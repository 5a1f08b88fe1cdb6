"""Telling the user how a job goes, on stderr.

totals.py   the progress bar, the summary, and results collected in order
edits.py    an edit to the root files that the folders do not run
warning.py  what will not do as its user expects
"""

from report.totals import Stats, collect, plural, progress
from report.warning import warn, warn_of_options, warn_of_results, warn_once

__all__ = [
    "Stats", "collect", "plural", "progress", "warn", "warn_of_options", "warn_of_results", "warn_once",
]  # fmt: skip
