"""The `ernie` command."""
