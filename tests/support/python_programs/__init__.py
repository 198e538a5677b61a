"""A fuzzer of `dimwise.torch.export`: random Python programs, compared with eager.

    python -m support.python_programs ROUTE FIRST_SEED COUNT

Routes
    module       program.module()
    loaded       that, then the saved and loaded program, then its decomposition
    onnx         torch.onnx.export, run by onnxruntime
    executorch   ExecuTorch with its default settings
    aoti         AOTInductor

The last four load the saved program in a process in which dimwise has exported nothing, and the
plug-in is not installed.

Each program is a source file with branches on sizes, loops over sizes, branches on data, or all of
these. Some have Python side effects, and are labelled so. A program runs at every size of a small
box, at larger sizes if it loops, and on several inputs per size if it branches on data. Outputs,
errors, and writes to the input and to a buffer are compared with eager; in the three runtimes, only
outputs and errors.

A fault is a wrong value, a result where eager raises, an error of the exported or loaded module
where eager has none, an internal error of `export`, or a crash. A refusal is no fault, nor is an
error during or after lowering: both are counted by reason. A mismatch is ignored if
eager's own result changes as much when the input is perturbed by rounding errors.
"""
