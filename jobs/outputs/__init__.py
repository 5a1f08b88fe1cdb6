"""Files out: JSON Lines, or a table with the input's columns.

output.py    which writer the output gets: csv_output.py or parquet_output.py
joining.py   the table that they write: each result beside its row
finished.py  whether an output that is already there is whole
"""
