"""Builds the environment of a subprocess that uses the CUDA stub and Triton's interpreter."""

import os
import subprocess
import sysconfig
from pathlib import Path

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


def find_include_directories():
    """Returns the CUDA header directories, or an empty list without a CUDA build of torch."""
    runtime = [path.parent for path in SITE_PACKAGES.glob("nvidia/*/include/cuda_runtime_api.h")]
    return runtime and [*runtime, SITE_PACKAGES / "triton/backends/nvidia/include"]


def build_cuda_environment(build_directory):
    """Compiles `stub.c` into `build_directory`, and returns the variables that preload it."""
    library = Path(build_directory, "libcuda.so.1")
    command = ["gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    command += [f"-I{directory}" for directory in find_include_directories()]
    subprocess.run([*command, Path(__file__).with_name("stub.c"), "-o", library], check=True)
    return os.environ | {"LD_PRELOAD": str(library), "TRITON_INTERPRET": "1"}
