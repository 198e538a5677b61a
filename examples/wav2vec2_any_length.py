"""wav2vec2 for audio of any length, as one program, compiled by AOTInductor.

The model raises on fewer than 400 samples, and so does the program. Needs transformers and a C++
compiler.
"""

import torch
import transformers
from torch.export import Dim

import dimwise.torch


class Letters(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        return self.model(audio).logits


dimwise.torch.install()
model, args = Letters().eval().requires_grad_(requires_grad=False), (torch.randn(1, 16_000),)
shapes = {"audio": {1: Dim("samples")}}

program = dimwise.torch.export(model, args, dynamic_shapes=shapes)
print(dimwise.torch.report(program))
sizes = dimwise.torch.verify(program, model, args, dynamic_shapes=shapes)
print(f"The program equals eager at {len(sizes)} sizes.")

library = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
sizes = dimwise.torch.verify(library, model, args, dynamic_shapes=shapes, atol=2e-3)
print(f"AOTInductor equals eager at {len(sizes)} sizes.")
