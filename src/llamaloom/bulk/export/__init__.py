"""Finished records as a table: CSV or Parquet."""
