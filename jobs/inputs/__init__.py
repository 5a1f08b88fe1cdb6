"""Files in: from bytes to Requests.

prompts.py  from rows to Requests. Start here. sharegpt.py and openai_batch.py are for rows in those two styles
formats.py  which reader a file gets: json_rows.py, csv_rows.py, excel_rows.py or parquet_rows.py
tables.py   what the last three share: a header, and cells that set options
files.py    from bytes to lines of text
"""
