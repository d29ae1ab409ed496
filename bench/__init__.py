"""The training job and the benchmarks: `python -m bench --help`."""
