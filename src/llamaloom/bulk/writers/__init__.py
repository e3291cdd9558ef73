"""Where a job's records go: a stream, a NumPy file, or a table in CSV, Parquet or a workbook."""
