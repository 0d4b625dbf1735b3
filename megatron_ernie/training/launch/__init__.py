"""All that comes before the first step: checks, the run folder, tokenizers, data, weights. Begin at `launch.py`."""
