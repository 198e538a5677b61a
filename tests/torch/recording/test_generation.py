"""`generate()` of small random `transformers` models, on exported programs and after `warm_up`."""

import pytest
import torch
import transformers

import dimwise.torch

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
OPTIONS = {"llama": {}, "mistral": {"sliding_window": 8}, "mamba": {}}
GENERATION = {
    "min_new_tokens": 5,
    "max_new_tokens": 5,
    "pad_token_id": 0,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def create_model(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **OPTIONS[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate_logits(model, batch_size, length, padding_length):
    mask = torch.ones(batch_size, length, dtype=torch.long)
    mask[0, :padding_length] = 0
    tokens = (torch.arange(mask.numel()).view_as(mask) % 90 + 4) * mask
    return model.generate(tokens, attention_mask=mask, **GENERATION).logits


def record_requests(model):
    with dimwise.torch.record_calls(model) as calls:
        for request in (2, 5, 1), (3, 11, 4), (1, 4, 0):
            generate_logits(model, *request)
        generate_logits(model, 1, 12, 0)
    return calls


REQUESTS = (1, 1, 0), (4, 2, 1), (5, 7, 0), (2, 70, 9)


@pytest.mark.parametrize("name", OPTIONS)
def test_generate_on_programs(name):
    model = create_model(name)
    exported = dimwise.torch.export_calls(record_requests(model))
    for request in REQUESTS:
        with exported.replace_modules():
            actual = generate_logits(model, *request)
        torch.testing.assert_close(actual, generate_logits(model, *request), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generate_compiles_nothing_after_warm_up(plugin, name):
    model = create_model(name)
    calls = record_requests(model)
    model.compile(dynamic=True, backend="eager")
    assert dimwise.torch.warm_up(model, calls)
    with torch.compiler.set_stance("fail_on_recompile"):
        for request in REQUESTS:
            generate_logits(model, *request)


def test_any_number_of_image_tokens():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        image_token_id=5,
        video_token_id=6,
        vision_start_token_id=7,
        vision_end_token_id=8,
    )
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()

    def generate_caption(height, width):
        tokens = torch.tensor([[9, 7, *[5] * (height * width // 4), 8, *[10] * width]])
        pixels = torch.randn(height * width, 1176, generator=torch.Generator().manual_seed(0))
        image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, height, width]])}
        types = (tokens == 5).int()
        return model.generate(tokens, mm_token_type_ids=types, **image, **GENERATION).logits

    with dimwise.torch.record_calls(model) as calls:
        generate_caption(4, 4)
        generate_caption(4, 6)
    exported = dimwise.torch.export_calls(calls)
    for grid in (2, 2), (2, 6), (12, 10):
        with exported.replace_modules():
            actual = generate_caption(*grid)
        torch.testing.assert_close(actual, generate_caption(*grid), rtol=1e-3, atol=1e-4)
