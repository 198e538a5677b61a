"""A differential fuzzer: random programs on each back end, with and without the plug-in.

    python -m support.pipelines BACKEND FIRST_SEED COUNT

Back ends
    aot_eager    torch.compile without code generation
    triton       Inductor on an emulated CUDA device, with kernels on Triton's interpreter
    cpp          Inductor's C++ at -O0; some programs again from the disk caches
    export       torch.export, then saved and loaded, then decomposed
    onnx         torch.onnx.export, run by onnxruntime
    aoti         AOTInductor, five programs to a package; only those that stock torch decomposes
    executorch   ExecuTorch

A program runs at both bounds of its ranges, between them, and on invalid data. Values, gradients,
writes to inputs, and the outputs' strides and aliasing are compared with eager. Under torch.compile
only the first one to three calls may compile; a later call runs if an existing graph accepts it.

Where stock torch equals eager the plug-in must too, and where stock torch raises, the plug-in must
not return a wrong result. Stock torch runs only if the plug-in differs from eager. On `triton` and
`cpp`, some seeds also compare generated code at large sizes: see `generated_code.py`. On `triton`
they check the versions of each kernel at unaligned sizes and around 2**31: see `size_limits.py`.
Under odd hash seeds, C++ kernels run on three threads at every size: see `parallel_kernels.py`.

These cases are not faults:

- An input that `program.module()` rejects is judged there alone. An AOTInductor package or a
  decomposed program may reject it too, and ExecuTorch, which runs no checks, need not.
- ONNX runs no checks either, so it gets only inputs that eager accepts. It may reject an input
  that `program.module()` rejects. It may be wrong there only if stock torch's ONNX model is wrong
  too, or if stock torch has the same guard and builds no working ONNX model at all.
- Decomposing an operator loses its own argument checks. That counts only where stock torch builds
  the program and keeps the check.
- Stock torch drops `torch._check(u <= 7.5)`, and so can miss that a declared range is false. If the
  plug-in rejects that range, stock torch must reject it with `u <= 7`.
- No program has a Python branch on whether a size is 0 or 1: `torch.export` evaluates that for
  sizes of 2 and more.

One known difference is still reported: a `cond` branch that fails for all data, such as a view of 2
elements as `(u, 3)`, is rejected when it is traced. Stock torch rejects it only when it runs.
"""
