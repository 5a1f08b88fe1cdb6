"""Results saved as they finish.

journal.py  the journal, and its merge into the output
ranks.py    how several processes share it
record.py   what made an output, and how another job differs from that
"""
