"""Around the steps: batches, the position in the data, metrics and checkpoints. Begin at `loop.py`."""
