"""One step: the model with its optimizer, the passes, and what is drawn and balanced. Begin at `trainer.py`."""
