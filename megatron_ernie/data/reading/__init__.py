"""Finding data files, and reading each format."""
