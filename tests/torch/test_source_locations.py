import gc
import weakref

import torch

from dimwise.torch.source_locations import find_model_frame


def test_the_model_frame_is_the_innermost_outside_the_libraries():
    def forward():
        return find_model_frame()

    found = forward()
    assert found.frame.f_code is forward.__code__
    assert found.callees == [find_model_frame.__code__]


def test_finding_the_model_frame_keeps_no_tensor_alive():
    def forward(x):
        assert find_model_frame().frame.f_locals["x"] is x
        return weakref.ref(x)

    gc.disable()
    try:
        reference = forward(torch.ones(1))
        assert reference() is None
    finally:
        gc.enable()
