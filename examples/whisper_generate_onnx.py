"""Whisper's encoder and decoder, from recorded calls to `generate()` on onnxruntime.

The audio is synthetic, so that no data set is needed. Needs transformers, onnxscript and
onnxruntime.
"""

import onnxruntime
import torch
import transformers

import dimwise.torch

NAME = "openai/whisper-tiny"
SAMPLING_RATE = 16_000
model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
processor = transformers.WhisperProcessor.from_pretrained(NAME)


def generate_tokens(durations: list[float], language: str) -> torch.Tensor:
    """Returns the tokens in `language` for a padded batch of chirps of `durations` in seconds."""
    times = [torch.arange(0, duration, 1 / SAMPLING_RATE) for duration in durations]
    audio = [torch.sin(2000 * time**2).numpy() for time in times]
    request = processor(
        audio, sampling_rate=SAMPLING_RATE, return_attention_mask=True, return_tensors="pt"
    )
    return model.generate(**request, language=language, min_new_tokens=12, max_new_tokens=12)


with dimwise.torch.record_calls(model, model.get_encoder()) as calls:
    generate_tokens([1, 2], "en")
    generate_tokens([3, 1, 2], "en")
print(calls)
exported = dimwise.torch.export_calls(calls)

sessions = {}
for name, program in exported.programs.items():
    graph = torch.onnx.export(program, output_names=program.graph_signature.user_outputs)
    sessions[name] = onnxruntime.InferenceSession(graph.model_proto.SerializeToString())

for durations, language in ([4], "en"), ([0.5, 6, 2, 9], "fr"):
    with exported.replace_modules(sessions):
        tokens = generate_tokens(durations, language)
    print(processor.batch_decode(tokens, skip_special_tokens=True))
    assert tokens.equal(generate_tokens(durations, language))
print("onnxruntime equals eager in every token.")
