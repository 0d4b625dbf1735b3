"""The speech codec: sound to a few codes every 80 ms, and back."""
