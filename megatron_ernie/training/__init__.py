"""The trainer and what surrounds it: schedules, the run folder and metrics."""
