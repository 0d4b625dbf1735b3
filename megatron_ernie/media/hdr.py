"""HDR video, which phones record by default, brought to sRGB. Read as ordinary video, it is pale and grey."""

import numpy as np

PQ, HLG = 16, 18
"""FFmpeg's numbers for the two transfer functions of ITU-R BT.2100."""

_WHITE_NITS = 203
_KNEE = 0.8
"""Light above this share of white is squeezed, so that highlights keep some detail. The curve is our own."""
_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_srgb(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """uint8 [height, width, 3] from uint16 in BT.2020's primaries."""
    signal = pixels / np.float32(65535)
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = (nits[..., None, :] * _BT2020_TO_BT709).sum(-1).clip(min=0) / _WHITE_NITS
    light = np.where(light < _KNEE, light, _KNEE + (1 - _KNEE) * np.tanh((light - _KNEE) / (1 - _KNEE)))
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """On the reference display of 1,000 nits."""
    scene = np.where(signal < 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene * _LUMINANCE).sum(-1, keepdims=True) ** 0.2
