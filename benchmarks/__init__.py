"""Speed, through the public API. Each module is a command: `python -m benchmarks.rope --help`."""
