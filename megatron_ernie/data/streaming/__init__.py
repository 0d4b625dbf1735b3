"""From those tables to batches: mixing, packing and composing."""
