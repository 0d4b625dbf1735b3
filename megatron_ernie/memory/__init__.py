"""What a step keeps for backward, in which form, and where."""
