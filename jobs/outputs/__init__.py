"""Files out: JSON Lines, or a table with the input's columns.

output.py    which writer the output gets: csv_output.py, excel_output.py or parquet_output.py
joining.py   the table that they write: each result beside its row
finished.py  reading an output that is already there, and checking that it is whole
retried.py   that output with the results of --retry in their places
"""
