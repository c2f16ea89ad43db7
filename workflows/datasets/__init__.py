"""Raw clips in, Parquet rows out."""
