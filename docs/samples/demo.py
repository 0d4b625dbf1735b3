"""Draws the README's picture after `make demo`: python docs/samples/demo.py runs/tiny docs/samples/demo.png"""

import sys
from itertools import product

from matplotlib.figure import Figure

import megatron_ernie
from megatron_ernie import Request

IMAGES = [
    f"a {colour} {shape}" for colour, shape in product(("red", "green", "blue"), ("circle", "square", "triangle"))
]
CLIPS = ["a yellow circle moving right", "a red triangle moving up"]


def main(run: str, out: str) -> None:
    model = megatron_ernie.load(run)
    images = model.generate_all(Request(prompt, to="image") for prompt in IMAGES)
    clips = model.generate_all(Request(prompt, to="video") for prompt in CLIPS)
    rows = [[image.pixels[0] for image in images], *(clip.pixels for clip in clips)]

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots(len(rows), len(IMAGES), subplot_kw={"xticks": [], "yticks": []})
    for row, pictures in zip(axes, rows, strict=True):
        for cell, picture in zip(row, pictures, strict=True):
            cell.imshow(picture, interpolation="nearest")
    for cell, prompt in zip([*axes[0], *axes[1:, 0]], IMAGES + CLIPS, strict=True):
        cell.set_title(prompt, fontsize=8, loc="left")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
