"""Train ultra-sparse mixtures of experts in the manner of ERNIE 5.0."""
