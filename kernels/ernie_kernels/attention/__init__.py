"""Attention under a column mask."""
