"""`ernie data prepare`. `run` goes through `plan`, `scan` (which asks `judge`), `duplicates`, `shards` and `report`."""
