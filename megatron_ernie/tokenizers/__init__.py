"""Tokenizers: training, storing and running them."""
