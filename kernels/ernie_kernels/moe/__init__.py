"""Routing and dropless experts."""
