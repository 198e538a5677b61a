"""Exports a small vision transformer for a range of image sizes, with stock torch and with dimwise.

Like real ones, the model pads an image only if it must, and resizes its positions only if the image
is not the size that it was trained on. One trace sees one side of each branch.
"""

import itertools
import logging
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import dimwise.torch

PATCH, GRID, WIDTH = 8, 4, 32
SIDES = [8, 13, 32, 40, 61, 128]
SIZES = list(itertools.product([1, 2, 16], SIDES, SIDES))
EXAMPLE = (torch.randn(2, 3, PATCH * GRID, PATCH * GRID),)
DECLARED = {
    0: Dim("batch", min=1, max=16),
    2: Dim("height", min=8, max=128),
    3: Dim("width", min=8, max=128),
}


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(torch.randn(1, WIDTH, GRID, GRID))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True)

    def forward(self, image):
        height, width = image.shape[2:]
        if height % PATCH != 0 or width % PATCH != 0:
            image = F.pad(image, (0, -width % PATCH, 0, -height % PATCH))
        tokens, positions = self.patches(image), self.positions
        if tokens.shape[2:] != positions.shape[2:]:
            positions = F.interpolate(positions, tokens.shape[2:], mode="bilinear")
        return self.layer((tokens + positions).flatten(2).transpose(1, 2)).mean(1)


def is_right(run, model, size):
    image = torch.randn(size[0], 3, *size[1:])
    try:
        return torch.allclose(run(image), model(image), atol=1e-4)
    except AssertionError, RuntimeError:  # the program refuses the size
        return False


def attempt(title, export, model, dims):
    program, start = None, time.process_time()
    try:
        program = export(model, EXAMPLE, dynamic_shapes=(dims,))
    except torch._dynamo.exc.UserError as error:
        outcome = "refused: " + str(error).partition("!")[0]
    seconds = time.process_time() - start
    if program is not None:
        run = program.module()
        right = sum(is_right(run, model, size) for size in SIZES)
        outcome = f"equals eager at {right} of {len(SIZES)} sizes"
    print(f"{title:<32}{seconds:>5.1f} s  {outcome}", flush=True)
    return program


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)  # torch uses parts of itself that it deprecated
    model = Vision().eval()
    free = dict.fromkeys(DECLARED, Dim.AUTO)
    torch.export.export(model, EXAMPLE)  # pays for torch's imports, so that no row does
    print("A vision transformer, for batches of 1 to 16 and sides of 8 to 128 pixels\n")
    attempt("torch.export, declared ranges", torch.export.export, model, DECLARED)
    attempt("torch.export, Dim.AUTO", torch.export.export, model, free)
    dimwise.torch.install()
    program = attempt("dimwise.torch.export", dimwise.torch.export, model, DECLARED)
    build = "compiled" if dimwise.COMPILED else "interpreted"
    print(f"\n{dimwise.torch.report(program)}\n\nTimes are CPU time, with dimwise {build}.")


if __name__ == "__main__":
    main()
