"""Finished records as a table: CSV, Parquet or a workbook."""
