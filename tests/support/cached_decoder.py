"""A small decoder whose cache is a plain object, with a window, a counter and a recurrent state."""

from dataclasses import dataclass, field

import torch

WINDOW = 4


@dataclass
class Cache:
    keys: torch.Tensor | None = None
    state: torch.Tensor | None = None
    seen: int = 0
    options: dict = field(default_factory=lambda: {"window": WINDOW})


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(4096, 8)

    def forward(self, tokens, cache, mask=None):
        x = self.embed(tokens)
        if cache.keys is None:
            keys, cache.state = x, x.sum(1)
        else:
            keys = torch.cat([cache.keys, x], 1)
            cache.state.add_(x.sum(1))
        cache.seen += tokens.shape[1]
        cache.keys = keys[:, -cache.options["window"] :]
        scale = 1 if mask is None else mask.sum(1, keepdim=True)
        return {"scores": keys.sum(1) * scale + cache.state * cache.seen, "cache": cache}


def generate_scores(model, batch_size, length, step_count=4, *, has_mask=True):
    """Returns the scores of each step, and the final cache."""
    tokens = torch.arange(batch_size * length).view(batch_size, length) % 7
    cache, scores = Cache(), []
    with torch.no_grad():
        for step in range(step_count):
            mask = torch.ones(batch_size, length + step) if has_mask else None
            result = model(tokens, cache, mask=mask)
            assert result["cache"] is cache
            scores.append(result["scores"])
            tokens = scores[-1].argmax(-1, keepdim=True)
    return torch.stack(scores), vars(cache)
