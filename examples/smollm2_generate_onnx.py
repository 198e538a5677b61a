"""SmolLM2 with its KV cache, from recorded calls to `generate()` on onnxruntime.

Needs transformers, onnxscript and onnxruntime.
"""

import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers

import dimwise.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")


def generate_tokens(prompts: list[str], token_count: int) -> torch.Tensor:
    """Returns the padded `prompts`, each followed by up to `token_count` greedy tokens."""
    request = tokenizer(prompts, padding=True, return_tensors="pt")
    return model.generate(**request, max_new_tokens=token_count, do_sample=False)


with dimwise.torch.record_calls(model) as calls:
    generate_tokens(["Hello", "The sky is blue because"], 3)
    generate_tokens(["One, two,", "Hi", "The three primary colours of light are"], 3)
print(calls)
exported = dimwise.torch.export_calls(calls)

sessions = {}
with tempfile.TemporaryDirectory() as directory:
    for name, program in exported.programs.items():
        path, output_names = Path(directory, f"{name}.onnx"), program.graph_signature.user_outputs
        torch.onnx.export(program, f=path, output_names=output_names, external_data=False)
        sessions[name] = onnxruntime.InferenceSession(path)

prompts = ["The capital of France is", "def fibonacci(n):", "Water", "To make a cup of tea, first"]
with exported.replace_modules(sessions):
    tokens = generate_tokens(prompts, 16)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n---\n")
assert tokens.equal(generate_tokens(prompts, 16))
print("onnxruntime equals eager in every token.")
