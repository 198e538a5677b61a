"""Compares dynamic Triton kernels with static ones, with and without the plug-in.

Each kernel is traced at aligned sizes, and launched there and at slightly larger, unaligned ones.
By default the kernels are compiled for sm_90 on the tests' CUDA stub, and each cell counts the
instructions in the binaries that one call launches, with their first autotuning configuration.
That is no time: a binary includes paths that may never run. `--time` measures them on a GPU.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.testing import do_bench

import dimwise.torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

type Shapes = list[tuple[int, ...]]


def partition_windows(x: torch.Tensor) -> torch.Tensor:
    """Returns the shifted 8 x 8 windows of the images `x`, as in Swin."""
    batch, height, width, channels = x.shape
    x = x.roll((-4, -4), (1, 2)).view(batch, height // 8, 8, width // 8, 8, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, 64, channels)


def apply_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Returns `x` with the rotary position embedding of `cos` and `sin`."""
    x = x.transpose(1, 2)
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).contiguous()


KERNELS: dict[str, tuple[Callable[..., Any], Shapes, Shapes]] = {
    "bias_gelu": (
        lambda x, bias: F.gelu(x + bias),
        [(4096, 12288), (12288,)],
        [(4097, 12289), (12289,)],
    ),
    "transpose": (lambda x: x.mT.contiguous(), [(64, 1024, 768)], [(65, 1025, 769)]),
    "cat": (
        lambda x, y: torch.cat([x * 2, y + 1], 2),
        [(64, 8, 768, 128), (64, 8, 256, 128)],
        [(65, 9, 769, 129), (65, 9, 257, 129)],
    ),
    "pad": (lambda x: F.pad(x, (1, 1, 1, 1)) * 2, [(64, 48, 112, 128)], [(65, 49, 113, 129)]),
    "window": (partition_windows, [(64, 56, 64, 192)], [(65, 56, 72, 193)]),
    "rope": (
        apply_rope,
        [(64, 512, 16, 128), (512, 128), (512, 128)],
        [(65, 513, 17, 130), (513, 130), (513, 130)],
    ),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), [(64, 48, 112, 128)], [(65, 49, 113, 129)]),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:]), [(64, 1024, 768)], [(65, 1025, 769)]),
}
"""Each function, with the shapes of its aligned and of its unaligned inputs."""
VARIANTS = "static", "stock", "dimwise"


def count_instructions(autotuner: Any) -> int:
    """Returns the number of sm_90 instructions in the first configuration of `autotuner`."""
    config = autotuner.configs[0]
    meta = autotuner._create_compile_meta(config)
    source = ASTSource(autotuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    options = {"num_warps": config.num_warps, "num_stages": 1}
    binary = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        environment = os.environ | {"PATH": str(tool.parent)}
        text = subprocess.check_output([tool, "-sass", file.name], text=True, env=environment)
    return len(re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP)\S", text))


def measure_instructions(compiled: Any, function: Any, shapes: Shapes) -> float:
    """Returns the instruction count of the kernels that `compiled` launches for `shapes`."""
    counts = []
    CachingAutotuner.run = lambda kernel, *_, **__: counts.append(count_instructions(kernel))
    compiled(*(torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes))
    return sum(counts)


def measure_time(compiled: Any, function: Any, shapes: Shapes) -> float:
    """Returns the microseconds that `compiled` takes for `shapes`, if it equals `function`."""
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    expected = function(*(tensor.float() for tensor in inputs)).bfloat16()
    torch.testing.assert_close(compiled(*inputs), expected, atol=1e-3, rtol=2e-2)
    return 1000 * do_bench(partial(compiled, *inputs), return_mode="median")


def measure_variant(name: str, variant: str, measure: Callable[..., float]) -> list[float]:
    """Returns `measure` for the kernel `name` in `variant`, at aligned and at unaligned sizes."""
    function, *all_shapes = KERNELS[name]
    torch._dynamo.reset()
    (dimwise.torch.install if variant == "dimwise" else dimwise.torch.uninstall)()
    compiled = torch.compile(function, dynamic=variant != "static")
    return [measure(compiled, function, shapes) for shapes in all_shapes]


def print_table(names: list[str], measure: Callable[..., float]) -> None:
    """Prints `measure` for the kernels `names`, and its geometric mean relative to static ones."""
    labels = [*VARIANTS, *(f"{variant}, unaligned" for variant in VARIANTS)]
    print(f"| Kernel | {' | '.join(labels)} |\n|---|{'--:|' * len(labels)}")
    ratios = []
    for name in names:
        halves = [*zip(*(measure_variant(name, variant, measure) for variant in VARIANTS))]
        ratios.append([value / half[0] for half in halves for value in half])
        cells = (f"{value:.0f}" for half in halves for value in half)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios))
    print(f"| Relative to static | {' | '.join(means)} |")


def main() -> None:
    """Prints the table that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--time", action="store_true", help="time the kernels on a GPU")
    options = parser.parse_args()
    torch.compiler.config.force_disable_caches = True
    warnings.filterwarnings("ignore", "dynamo_pgo")
    if options.time:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds\n")
        print_table(options.kernels, measure_time)
    elif "libcuda" in os.environ.get("LD_PRELOAD", ""):
        from support.cuda.emulation import install_device

        install_device()
        CachingAutotuner.precompile = lambda *_, **__: None
        torch._inductor.config.compile_threads = 1
        print_table(options.kernels, measure_instructions)
    else:
        from support.cuda.environment import build_cuda_environment

        with tempfile.TemporaryDirectory() as directory:
            environment = build_cuda_environment(directory) | {"TRITON_INTERPRET": "0"}
            subprocess.run([sys.executable, *sys.argv], env=environment, check=True)


if __name__ == "__main__":
    main()
