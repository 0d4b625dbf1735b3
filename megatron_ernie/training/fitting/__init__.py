"""Training the small networks around the backbone: the media tokenizers and the refiner. Begin at `loop.py`."""
