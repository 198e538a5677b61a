"""SmolLM2 with its KV cache, as one program for the prompt and for each later token.

Needs transformers.
"""

import torch
import transformers
from torch.export import Dim

import dimwise.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
Cache = list[tuple[torch.Tensor, torch.Tensor]]


class Step(torch.nn.Module):
    """From new tokens and the cache so far, the scores of the next token and the longer cache."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def forward(self, tokens: torch.Tensor, past: Cache) -> tuple[torch.Tensor, Cache]:
        cache = transformers.DynamicCache(past)
        scores = self.model(tokens, cache=cache, use_cache=True).logits[:, -1]
        return scores, [(layer.keys, layer.values) for layer in cache.layers]

    def cache_of(self, length: int) -> Cache:
        config = self.model.config
        shape = 1, config.num_key_value_heads, length, config.head_dim
        return [(torch.randn(shape), torch.randn(shape)) for _ in range(config.num_hidden_layers)]


model = Step().eval().requires_grad_(requires_grad=False)
args = torch.tensor([[1, 4093, 198, 1780, 314]]), model.cache_of(3)
new, past = Dim("new", min=1, max=512), Dim("past", min=0, max=512)
shapes = {"tokens": {1: new}, "past": [({2: past}, {2: past})] * len(args[1])}

program = dimwise.torch.export(model, args, dynamic_shapes=shapes)
print(dimwise.torch.report(program))
sizes = dimwise.torch.verify(program, model, args, dynamic_shapes=shapes)
print(f"The program equals eager at {len(sizes)} sizes.")

tokenizer, run = transformers.AutoTokenizer.from_pretrained(NAME), program.module()
tokens, cache = torch.tensor([tokenizer.encode("The capital of France is")]), model.cache_of(0)
for _ in range(8):
    scores, cache = run(tokens, cache)
    tokens = scores.argmax(-1, keepdim=True)
    print(tokenizer.decode(tokens[0]), end="")
print()
