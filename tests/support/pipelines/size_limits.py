"""Runs the versions of Triton kernels at aligned and unaligned sizes, and around 2**31 elements.

Each launch must satisfy the kernel's signature and equal Inductor's own kernel: see
`support.cuda.access_traces`. Errors of other kinds, such as for an invalid size, are only counted.
"""

import math
import random
from collections import Counter
from dataclasses import replace

import torch

from support.pipelines.backends import compile_program
from support.pipelines.verdicts import describe_error
from support.tensor_programs import DIMENSIONS, generate_large_program


def generate_limit_program(seed):
    """Returns a large program whose later trials are unaligned, or have about 2**31 elements."""
    rng, program = random.Random(f"limits {seed}"), generate_large_program(seed)
    example = program.trials[-1]
    unaligned = {name: size + rng.choice([0, 1, 2, 3]) for name, size in example.sizes.items()}
    all_sizes = [example.sizes, unaligned]
    dimensions = DIMENSIONS[program.parameters[0]]
    name = rng.choice(dimensions)
    # Programs enlarge their inputs by small factors, so their kernels reach the limit earlier.
    for element_count, excess in (2**31 // rng.choice([2, 3, 4]), 0), (2**31 - 1, 0), (2**31, 1):
        sizes = rng.choice(all_sizes[:2])
        other_count = math.prod(sizes[other] for other in dimensions if other != name)
        all_sizes.append(sizes | {name: element_count // other_count + excess})
    trials = [replace(example, sizes=sizes) for sizes in all_sizes]
    return replace(program, trials=trials, traced_count=1, dynamic=True)


def _allocate_inputs(program, trial):
    """Returns uninitialized inputs of `program` for `trial`."""
    inputs = []
    for name in program.parameters:
        is_channels_last = name == "z" and program.is_channels_last
        memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        shape = [trial.sizes[dimension] for dimension in DIMENSIONS[name]]
        inputs.append(torch.empty(shape, device="cuda", memory_format=memory_format))
    return inputs


def compare_versions(program):
    """Yields the index of each trial of `program`, with a tally and a fault's message or ""."""
    from support.cuda.access_traces import compare_kernel_versions

    compiled = compile_program(program, "inductor", "cuda")
    with compare_kernel_versions() as launches:
        for index, trial in enumerate(program.trials):
            tally, fault = Counter(), ""
            try:
                compiled(*_allocate_inputs(program, trial))
            except AssertionError as error:
                fault = describe_error(error)
            except Exception as error:
                tally[f"kernel versions: call raised {type(error).__name__}"] += 1
            for launch in launches:
                width = 32 if launch.is_narrow else 64
                tally[
                    f"kernel versions: compared version {launch.version_index}, {width} bits"
                ] += 1
            launches.clear()
            torch.cuda.empty_cache()
            yield index, (tally, fault)
