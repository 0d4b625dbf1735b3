"""A judge of generated media that has seen only real ones."""

from collections.abc import Sequence

import numpy as np

WIDTHS = (0.5, 1.0, 2.0, 4.0)
"""Of the Gaussian kernel, in mean squared distances between training items."""
RIDGES = (0.001, 0.01, 0.1, 1.0)


class Classifier:
    """Kernel ridge regression on `features` [items, width], for up to a few thousand items.

    The kernel's width and the ridge are chosen by the leave-one-out error on these same items, and on nothing else.
    """

    def __init__(self, features: np.ndarray, labels: Sequence[str]) -> None:
        self.features, self.labels = features.astype(np.float64), sorted(set(labels))
        targets = (np.array(labels)[:, None] == np.array(self.labels)).astype(np.float64)
        distances, fits = squared_distances(self.features, self.features), []
        for width in np.array(WIDTHS) * max(distances.mean(), 1e-12):
            values, vectors = np.linalg.eigh(np.exp(-distances / width))
            for ridge in RIDGES:
                weights = vectors @ (vectors.T @ targets / (values + ridge)[:, None])
                left_out_errors = weights / (vectors**2 @ (1 / (values + ridge)))[:, None]
                fits.append((np.square(left_out_errors).sum(), width, weights))
        _, self.width, self.weights = min(fits, key=lambda fit: fit[0])

    def predict(self, features: np.ndarray) -> list[str]:
        scores = np.exp(-squared_distances(features, self.features) / self.width) @ self.weights
        return [self.labels[best] for best in scores.argmax(1)]

    def accuracy(self, features: np.ndarray, labels: Sequence[str]) -> float:
        return float(np.mean([guess == label for guess, label in zip(self.predict(features), labels, strict=True)]))


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[n, ...] and [m, ...] -> [n, m]"""
    first, second = (each.reshape(len(each), -1).astype(np.float64) for each in (first, second))
    return (np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T).clip(min=0)
