"""The ranks of a job, and how parameters and gradients lie on them."""
