"""Synthetic sounds whose pitch is known."""

import numpy as np

RATE = 16_000


def vowel(hertz, seconds, formant=700):
    """The harmonics of `hertz`, loudest near `formant`, over a little noise."""
    time, partials = np.arange(round(seconds * RATE)) / RATE, np.arange(hertz, 4000, hertz)
    sound = np.sin(2 * np.pi * time[:, None] * partials) @ (1 / (1 + ((partials - formant) / 400) ** 2))
    return (0.5 * sound / np.abs(sound).max() + noise(len(time)) / 100).astype(np.float32)


def noise(samples, seed=0):
    """Its loudness changes every 50 ms."""
    random = np.random.default_rng(seed)
    loudness = np.repeat(10 ** random.uniform(-3, -0.7, samples // 800 + 1), 800)[:samples]
    return (random.standard_normal(samples) * loudness).astype(np.float32)
