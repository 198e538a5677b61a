"""Makes the fuzzer's small tensors reach the parallel versions of the plug-in's C++ kernels."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from dimwise.torch.patches.inductor import parallel_loops


@contextmanager
def force_parallel_kernels(backend_name):
    """Lowers the plug-in's thresholds for `backend_name`, under an odd `PYTHONHASHSEED`.

    Inductor's own threshold stays. A process that runs such a kernel can no longer fork safely.
    """
    is_odd = os.environ.get("PYTHONHASHSEED", "").endswith(tuple("13579"))
    if backend_name not in ("cpp", "aoti") or not is_odd:
        yield
        return
    options = SimpleNamespace(cpp=SimpleNamespace(dynamic_threads=False, min_chunk_size=1))
    with (
        mock.patch.multiple(parallel_loops, config=options, _MIN_ROW_WORK=4),
        torch._inductor.config.patch({"cpp.threads": 3}),
    ):
        yield
