"""Training the audio codec."""
