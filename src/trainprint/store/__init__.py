"""The folder of Parquet files that holds runs, traces, baselines and checks."""
