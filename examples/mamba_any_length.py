"""Mamba for 1 to 4,096 tokens, as one program, run by onnxruntime.

The model's Python loop over the tokens becomes one scan per layer. The weights are random. Needs
transformers, onnxruntime and onnxscript.
"""

import onnxruntime
import torch
import transformers
from torch.export import Dim

import dimwise.torch


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=2)
        self.model = transformers.MambaForCausalLM(config)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits


model, args = Logits().eval().requires_grad_(requires_grad=False), (torch.randint(256, (1, 9)),)
shapes = {"ids": {1: Dim("length", min=1, max=4096)}}

program = dimwise.torch.export(model, args, dynamic_shapes=shapes)
print(dimwise.torch.report(program))

session = onnxruntime.InferenceSession(torch.onnx.export(program).model_proto.SerializeToString())
sizes = dimwise.torch.verify(session, model, args, dynamic_shapes=shapes)
print(f"onnxruntime equals eager at {len(sizes)} sizes.")
