"""Reading CSV tables, and writing results as CSV or Parquet."""
