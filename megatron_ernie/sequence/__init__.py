"""Documents laid out as packed batches: positions, mask and targets."""
