"""Files in: from bytes to Requests.

prompts.py  from rows to Requests. Start here. sharegpt.py and openai_batch.py are for rows in those two styles
formats.py  which reader a file gets: json_rows.py, csv_rows.py, excel_rows.py or parquet_rows.py
tables.py   what the last three share: named columns, and cells that set options. header.py skips a title
files.py    from bytes to lines of text

python_type.py imports the class that --json-schema names.
"""
