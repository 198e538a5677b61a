"""DINOv2 for any height and width, as one program, run in onnxruntime.

The model resizes its position grid unless the image has the size that it was trained at.
Needs transformers, onnxscript and onnxruntime.
"""

import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers
from torch.export import Dim

import dimwise.torch


class Features(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).last_hidden_state


dimwise.torch.install()
model, args = Features().eval().requires_grad_(requires_grad=False), (torch.randn(1, 3, 224, 224),)
shapes = {"image": {2: Dim("height", min=14, max=1036), 3: Dim("width", min=14, max=1036)}}

program = dimwise.torch.export(model, args, dynamic_shapes=shapes)
print(dimwise.torch.report(program))
sizes = dimwise.torch.verify(program, model, args, dynamic_shapes=shapes)
print(f"The program equals eager at {len(sizes)} sizes.")

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "dinov2.onnx")
    torch.onnx.export(program, f=file, verbose=False)
    session = onnxruntime.InferenceSession(file)
    sizes = dimwise.torch.verify(session, model, args, dynamic_shapes=shapes, atol=2e-3)
print(f"onnxruntime equals eager at {len(sizes)} sizes.")
