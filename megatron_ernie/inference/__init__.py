"""Running a trained model: logits, scores and the generation engine."""
