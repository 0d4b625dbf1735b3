"""Layers that take one pass over memory."""
