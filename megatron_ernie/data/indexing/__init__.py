"""From what was read to tables and tokens on disk, in the cache or in a prepared folder."""
