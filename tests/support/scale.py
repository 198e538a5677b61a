"""How many cases the seeded random tests run, and from which seed. `make fuzz` sets both."""

import os

SCALE = float(os.environ.get("DIMWISE_FUZZ_SCALE", "1"))
SEED = int(os.environ.get("DIMWISE_FUZZ_SEED", "0"))


def cases(usual):
    return max(1, int(usual * SCALE))
