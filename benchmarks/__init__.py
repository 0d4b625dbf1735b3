"""Our kernels and trainer beside their peers: `python -m benchmarks --help`."""
