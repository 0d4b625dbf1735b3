"""From files on disk to a numbered stream of packed sequences."""
