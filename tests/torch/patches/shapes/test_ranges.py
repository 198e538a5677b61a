"""Troubles with dynamic shapes that users have reported, each as a small program."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from support.size_ranges import (
    Model,
    check_compile,
    check_executorch,
    check_export,
    flags,
    self_attention,
)

pytestmark = pytest.mark.usefixtures("plugin")


def test_batch_example_of_one():
    """A batch declared as 1..16 stays dynamic when the example has one image."""
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
    model = Model(lambda net, x: net(x), net)
    check_export(model, lambda b: torch.randn(b, 3, 8, 8), [1, 2, 16], {0: Dim("b", min=1, max=16)})


def test_strided_convs_any_height():
    """Strided convolutions and a pool take odd and even heights."""
    net = nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1))
    model = Model(lambda net, x: net(x).mean((2, 3)), net)
    height = Dim("h", min=32, max=400)
    check_export(model, lambda h: torch.randn(1, 3, h, 16), [64, 32, 33, 34, 35, 400], {2: height})


def test_strided_convs_down_to_one_row():
    """The declared minimum height may shrink to a feature map of one row."""
    net = nn.Sequential(*(nn.Conv2d(3, 3, 3, 2, 1) for _ in range(4)))
    model = Model(lambda net, x: net(x).relu().mean((2, 3)), net)
    height = Dim("h", min=16, max=256)
    check_export(model, lambda h: torch.randn(2, 3, h, 64), [64, 16, 17, 33, 256], {2: height})


def test_pad_to_multiple_then_unet():
    """An image padded to a multiple of 8 goes down and up a U-Net with skips."""

    def unet(conv, x):
        h, w = x.shape[2:]
        y = F.pad(x, (0, (8 - w % 8) % 8, 0, (8 - h % 8) % 8))
        skips = []
        for _ in range(3):
            skips.append(y)
            y = F.max_pool2d(conv(y), 2)
        for skip in reversed(skips):
            y = F.interpolate(y, scale_factor=2.0) + skip
        return y[:, :, :h, :w]

    dims = {2: Dim("h", min=16, max=64), 3: Dim("w", min=16, max=64)}
    sizes = [(21, 30), (16, 16), (17, 64), (64, 63), (24, 25)]
    model = Model(unet, nn.Conv2d(2, 2, 3, padding=1))
    check_export(model, lambda h, w: torch.randn(1, 2, h, w), sizes, dims)


def test_pool_with_ceil_mode():
    """A pool that rounds up takes odd and even heights."""
    model = Model(lambda x: F.max_pool2d(x, 2, 2, padding=1, ceil_mode=True))
    height = Dim("h", min=8, max=64)
    check_export(model, lambda h: torch.randn(1, 2, h, 8), [20, 8, 9, 23, 64], {2: height})


def test_causal_mask_up_to_its_full_size():
    """A slice of a stored mask may be as long as the mask itself."""

    def attend(project, mask, x):
        n = x.shape[1]
        return self_attention(project, x, mask[:, :, :n, :n].contiguous())

    model = Model(attend, nn.Linear(8, 24), torch.ones(1, 1, 32, 32).tril().bool())
    check_export(
        model, lambda n: torch.randn(2, n, 8), [7, 1, 2, 31, 32], {1: Dim("n", min=1, max=32)}
    )


def test_mask_padded_for_alignment():
    """A mask padded to a multiple of 8 and cut back takes any length."""

    def attend(project, x):
        n = x.shape[1]
        mask = F.pad(torch.full((n, n), -1e4).triu(1), (0, 8 - n % 8))[:, :n]
        return self_attention(project, x, mask.expand(2, 2, n, n))

    model = Model(attend, nn.Linear(8, 24))
    check_export(
        model, lambda n: torch.randn(2, n, 8), [6, 2, 7, 8, 9, 64], {1: Dim("n", min=2, max=64)}
    )


def test_truncate_to_first_columns():
    """x[:, :10] takes inputs that are shorter or longer than 10."""
    model = Model(lambda x: x[:, :10] * 2)
    check_export(
        model, lambda n: torch.randn(3, n), [20, 2, 9, 10, 11, 64], {1: Dim("n", min=2, max=64)}
    )


def test_sliding_window_cache():
    """Keeping the last 16 cached steps works before and after the window fills."""
    model = Model(lambda past, new: torch.cat([past, new], 1)[:, -16:] + 1)

    def make(n):
        return (torch.randn(2, n, 4), torch.randn(2, 1, 4))

    check_export(model, make, [6, 2, 14, 15, 16, 40], {1: Dim("past", min=2, max=40)}, None)


def test_shifted_tokens_from_length_two():
    """Next-token differences work from length 2, where one step is left."""
    model = Model(lambda x: x[:, 1:] - x[:, :-1])
    check_export(model, lambda n: torch.randn(3, n, 4), [9, 2, 3, 64], {1: Dim("n", min=2, max=64)})


def test_topk_of_at_most_the_length():
    """topk(min(8, n)) takes inputs shorter or longer than 8."""
    model = Model(lambda x: x.topk(min(8, x.shape[1])).values)
    check_export(
        model, lambda n: torch.randn(3, n), [20, 2, 7, 8, 64], {1: Dim("n", min=2, max=64)}
    )


def test_max_pool1d_over_any_length():
    """max_pool1d takes any length, as max_pool2d does."""
    model = Model(lambda x: F.max_pool1d(x, 3, 2, 1))
    check_export(
        model, lambda n: torch.randn(2, 3, n), [20, 8, 9, 64], {2: Dim("n", min=8, max=64)}
    )


def test_chunk_a_dynamic_dim():
    """chunk(2) always gives two pieces from length 4 on, odd or even."""
    model = Model(lambda x: [piece.sum(0) for piece in x.chunk(2)])
    check_export(
        model, lambda n: torch.randn(n, 3), [10, 4, 5, 7, 64], {0: Dim("n", min=4, max=64)}
    )


def test_stft_over_any_length():
    """A spectrogram and a transposed convolution take any length of audio."""

    def spectrum(window, conv, x):
        z = torch.stft(x, 32, 10, window=window, return_complex=True, pad_mode="constant")
        return conv(torch.view_as_real(z).permute(0, 3, 1, 2))

    model = Model(spectrum, torch.hann_window(32), nn.ConvTranspose2d(2, 2, 3, padding=1))
    samples = Dim("n", min=40, max=4000)
    check_export(model, lambda n: torch.randn(2, n), [200, 40, 49, 51, 4000], {1: samples})


def test_experts_by_batched_matmul():
    """Tokens repeated for each expert and mixed by bmm take any length."""

    def mix(weights, x):
        tokens = x.reshape(-1, 8).repeat(4, 1).view(4, -1, 8)
        both = torch.bmm(tokens, weights)
        out = (both[..., ::2] * both[..., 1::2].sigmoid()).view(4, 2, -1, 8)
        return (out * x.softmax(-1)[..., :4].permute(2, 0, 1)[..., None]).sum(0)

    model = Model(mix, torch.randn(4, 8, 16))
    check_export(model, lambda n: torch.randn(2, n, 8), [6, 1, 2, 64], {1: Dim("n", min=1, max=64)})


def test_attention_over_selected_images():
    """Attention with a mask runs on the batch rows that a boolean mask keeps."""
    model = Model(lambda p, x, mask, keep: self_attention(p, x[keep], mask[keep]), nn.Linear(8, 24))

    def make(k):
        return (torch.randn(8, 5, 8), torch.randn(8, 1, 5, 5), flags(k))

    check_export(model, make, [3, 1, 2, 8])


def test_multihead_attention_over_selected_rows():
    """nn.MultiheadAttention runs on the batch rows that a boolean mask keeps."""

    def attend(attention, x, keep):
        x = x[keep]
        return attention(x, x + 1, x + 2, need_weights=False)[0]

    model = Model(attend, nn.MultiheadAttention(8, 2, batch_first=True))
    check_export(model, lambda k: (torch.randn(8, 5, 8), flags(k)), [3, 1, 2, 8])


def test_conv_over_predicted_length():
    """A convolution runs over frames repeated by predicted durations."""
    model = Model(
        lambda conv, x, n: conv(x.repeat_interleave(n, 1).mT), nn.Conv1d(4, 4, 3, padding=1)
    )

    def make(*n):
        return (torch.randn(1, 3, 4), torch.tensor(n))

    check_export(model, make, [(2, 3, 1), (0, 1, 0), (1, 1, 0), (9, 9, 9)])


def test_transposed_conv_over_predicted_length():
    """A vocoder's upsampling runs over a length that item() gives."""

    def vocode(up, x, lengths):
        frames = torch.arange(lengths.max().item())
        return up(x @ (frames[None] % 3 == torch.arange(3)[:, None]).float())

    model = Model(vocode, nn.ConvTranspose1d(4, 2, 4, 2, 1))
    check_export(model, lambda n: (torch.randn(1, 4, 3), torch.tensor([n])), [6, 1, 2, 30])


def test_conv_head_on_selected_boxes():
    """A convolution, batch norm and pool run on the crops that pass a threshold."""
    head = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )
    model = Model(lambda head, x, keep: head(x[keep]), head)
    check_export(model, lambda k: (torch.randn(8, 2, 6, 6), flags(k)), [3, 0, 1, 8])


def test_pad_or_crop_by_item():
    """F.pad takes an amount from item(), of either sign."""
    model = Model(lambda x, n: F.pad(x, (0, n.item() - x.shape[1])) * 2)
    check_export(model, lambda n: (torch.randn(2, 6), torch.tensor(n)), [9, 1, 5, 6, 20])


def test_top_scores_after_threshold():
    """topk takes min(4, count) of the scores that pass a threshold."""

    def best(scores, keep):
        scores = scores[keep]
        return scores.topk(min(4, scores.shape[0])).values

    check_export(Model(best), lambda k: (torch.randn(8), flags(k)), [6, 0, 1, 4, 8])


def test_boxes_flattened_after_mask():
    """Selected rows are reshaped with -1."""
    model = Model(lambda x, keep: x[keep].transpose(1, 2).reshape(-1, 6).softmax(-1))
    check_export(model, lambda k: (torch.randn(8, 4, 3), flags(k)), [3, 0, 1, 8])


def test_patch_grid_from_item():
    """A grid whose sides come from tolist() is regrouped into 2 x 2 blocks."""

    def positions(grid):
        h, w = grid.tolist()
        rows = torch.arange(h)[:, None].expand(-1, w)
        return rows.reshape(h // 2, 2, w // 2, 2).transpose(1, 2).flatten()

    check_export(
        Model(positions), lambda h, w: torch.tensor([h, w]), [(4, 6), (2, 2), (2, 8), (10, 2)]
    )


def test_window_mask_from_item():
    """Slices from the end are filled in a mask whose sides come from item()."""

    def regions(size):
        h, w = size.tolist()
        mask = torch.zeros(h, w)
        mask[-4:-2, :-4] = 1
        mask[-2:, -2:] = 2
        return mask.view(h // 4, 4, w // 4, 4).transpose(1, 2).reshape(-1, 16)

    check_export(
        Model(regions), lambda h, w: torch.tensor([h, w]), [(8, 12), (4, 4), (4, 8), (16, 4)]
    )


def test_image_copied_into_padded_canvas():
    """An image is copied into a corner of a canvas whose sides come from tolist()."""

    def paste(image, size):
        canvas = image.new_zeros(3, *size.tolist())
        canvas[:, :6, :5].copy_(image)
        return canvas

    check_export(
        Model(paste),
        lambda h, w: (torch.randn(3, 6, 5), torch.tensor([h, w])),
        [(8, 8), (6, 5), (6, 9)],
    )


def test_cache_write_at_item():
    """New steps are written into a cache at a position from item()."""

    def write(cache, new, position):
        start = position.item()
        cache = cache.clone()
        cache[:, start : start + new.shape[1]] = new
        return cache[:, : start + new.shape[1]].sum(1)

    def make(p):
        return (torch.randn(2, 16, 4), torch.randn(2, 3, 4), torch.tensor(p))

    check_export(Model(write), make, [4, 0, 1, 13])


def test_split_then_pad_sequence():
    """Rows split by given lengths are padded into one batch."""
    model = Model(lambda x, n: nn.utils.rnn.pad_sequence(x.split(n.tolist()), batch_first=True))
    check_export(
        model, lambda *n: (torch.randn(9, 2), torch.tensor(n)), [(2, 3, 4), (7, 1, 1), (3, 3, 3)]
    )


def test_tokens_routed_to_experts():
    """Tokens are sorted by expert, split by their counts and put back."""

    def route(weights, x, expert):
        order = expert.argsort(stable=True)
        counts = torch.bincount(expert, minlength=3)[:3].tolist()
        outs = [part @ w for part, w in zip(x[order].split(counts), weights)]
        return torch.zeros_like(x).index_add(0, order, torch.cat(outs))

    def make(*e):
        return (torch.randn(4, 5), torch.tensor(e))

    check_export(
        Model(route, torch.randn(3, 5, 5)), make, [(0, 1, 2, 1), (0, 0, 0, 0), (2, 2, 1, 2)]
    )


def test_index_by_scalar_tensor():
    """A row is picked by a 0-d tensor, also a negative one."""
    model = Model(lambda x, i: x[i] + x[i.item()])
    check_export(model, lambda i: (torch.randn(5, 3), torch.tensor(i)), [2, 0, 4, -1])


def test_sample_at_nonzero_points():
    """grid_sample reads the points that nonzero found."""

    def sample(image, keep):
        points = keep.view(2, 4).nonzero().float() / 4
        return F.grid_sample(image, points[None, :, None], align_corners=False)

    check_export(Model(sample), lambda k: (torch.randn(1, 2, 6, 6), flags(k)), [3, 1, 8])


def test_resize_to_size_from_item():
    """An image is resized to sides from tolist() and padded to a square."""

    def fit(x, size):
        h, w = size.tolist()
        return F.pad(F.interpolate(x, (h, w), mode="bilinear"), (0, 16 - w, 0, 16 - h))

    def make(h, w):
        return (torch.randn(1, 3, 6, 6), torch.tensor([h, w]))

    check_export(Model(fit), make, [(8, 12), (1, 1), (6, 6), (16, 16)])


def test_norms_of_selected_rows():
    """layer_norm and normalize run on the rows that a boolean mask keeps."""
    model = Model(lambda x, keep: F.normalize(F.layer_norm(x[keep].mT, (4,)), dim=1))
    check_export(model, lambda k: (torch.randn(8, 4, 3), flags(k)), [3, 0, 1, 8])


def test_attention_over_selected_tokens():
    """Attention runs over the tokens that a boolean mask keeps."""
    model = Model(lambda project, x, keep: self_attention(project, x[:, keep]), nn.Linear(8, 24))
    check_export(model, lambda k: (torch.randn(2, 8, 8), flags(k)), [3, 1, 2, 8])


def test_roll_of_selected_rows():
    """roll runs on the rows that a boolean mask keeps."""
    model = Model(lambda x, keep: x[keep].roll(1, 0))
    check_export(model, lambda k: (torch.randn(8, 4), flags(k)), [3, 0, 1, 8])


def test_one_graph_down_to_a_batch_of_one():
    """dynamic=True needs one graph for batches of 2, 1 and 5."""
    model = Model(lambda linear, x: linear(x).relu(), nn.Linear(4, 3))
    check_compile(model, lambda b: torch.randn(b, 4), [2, 1, 5], graphs=1)


def test_one_graph_after_a_square_image():
    """A square first image does not tie height to width."""
    model = Model(lambda conv, x: conv(x).relu(), nn.Conv2d(3, 4, 3))
    check_compile(model, lambda h, w: torch.randn(2, 3, h, w), [(8, 8), (8, 12), (14, 9)], graphs=1)


def test_one_graph_for_conv_batches_past_16():
    """A CPU convolution needs one graph for batches below and above 16."""
    model = Model(lambda conv, x: conv(x).relu(), nn.Conv2d(3, 4, 3))
    check_compile(model, lambda b: torch.randn(b, 3, 8, 10), [4, 15, 16, 40], graphs=1)


def test_one_graph_for_layer_norm_with_gradients():
    """Training through layer_norm needs one graph for all batches."""
    model = Model(lambda norm, x: norm(x).sum(), nn.LayerNorm(6)).requires_grad_()
    check_compile(
        model, lambda b: torch.randn(b, 5, 6, requires_grad=True), [3, 4, 9, 40], graphs=1
    )


def test_one_graph_for_a_decoder_with_skips():
    """Upsampling by 2 and joining a skip needs one graph for all even sizes."""

    def decode(down, x):
        up = F.interpolate(down(x), scale_factor=2, mode="bilinear")
        return torch.cat([x, up], 1)

    model = Model(decode, nn.Conv2d(3, 4, 3, 2, 1))
    sizes = [(16, 24), (32, 20), (18, 50), (64, 64)]
    check_compile(model, lambda h, w: torch.randn(2, 3, h, w), sizes, graphs=1)


def test_one_graph_for_adaptive_max_pool():
    """Global max pooling over time needs one graph for all lengths."""
    model = Model(lambda x: F.adaptive_max_pool1d(x, 1))
    check_compile(model, lambda n: torch.randn(2, 3, n), [7, 8, 9, 30], graphs=1)


def test_one_graph_for_diff():
    """torch.diff needs one graph for all lengths."""
    model = Model(lambda x: x.diff(dim=1).abs().sum(1))
    check_compile(model, lambda b, n: torch.randn(b, n), [(3, 7), (5, 8), (4, 30)], graphs=1)


@pytest.mark.slow
def test_inductor_flip_of_repeats():
    """Flipping repeated elements of a flattened transpose reads the right ones."""
    model = Model(lambda x: (x.t() * 3).flatten().repeat_interleave(2).flip(0))
    check_compile(model, lambda n: torch.randn(n, n), [2, 3, 7], "inductor")


def test_inductor_area_upsampling():
    """Area interpolation by a factor of 2 compiles."""
    model = Model(lambda x: F.interpolate(x, scale_factor=2, mode="area"))
    check_compile(model, lambda h, w: torch.randn(1, 2, h, w), [(5, 7), (6, 9)], "inductor")


@pytest.mark.slow
def test_inductor_downsample_by_reciprocal():
    """A scale factor of 1 / 300 gives eager's length and values."""
    model = Model(lambda x: F.interpolate(x, scale_factor=1 / 300, mode="nearest"))
    check_compile(model, lambda n: torch.randn(1, 2, 300 * n), [396, 5, 99, 198], "inductor")


@pytest.mark.slow
def test_inductor_split_reshape_cat():
    """Pieces that are split, reshaped with -1 and joined again compile."""

    def regroup(x):
        parts = [p.reshape(x.shape[0], -1, 4) for p in x.split([2, 3, 1], 1)]
        return torch.cat(parts, 1).softmax(-1)

    check_compile(
        Model(regroup), lambda b, n: torch.randn(b, 6, 4 * n), [(3, 2), (5, 3), (2, 1)], "inductor"
    )


@pytest.mark.slow
def test_executorch_selected_rows_are_bounded():
    """The result of a boolean mask is planned for the whole input."""
    pytest.importorskip("executorch")
    model = Model(lambda x, keep: x[keep] * 2)
    rows = Dim("rows", min=2, max=16)

    def make(n, k):
        return (torch.randn(n, 3), flags(k, n))

    check_executorch(model, make, [(8, 3), (2, 1), (16, 16)], {0: rows}, {0: rows})


def test_executorch_slice_by_item_is_bounded():
    """A slice that ends at item() is planned for the length of what it slices."""
    pytest.importorskip("executorch")
    model = Model(lambda x, n: x[: n.item()] * 2)
    check_executorch(model, lambda n: (torch.randn(8, 3), torch.tensor(n)), [3, 1, 8])


@pytest.mark.slow
def test_executorch_mask_of_longest_length():
    """A padding mask as long as lengths.max().item() lowers, the input's length bounding it."""
    pytest.importorskip("executorch")

    def masked(x, lengths):
        steps = torch.arange(lengths.max().item())
        return x.masked_fill(steps >= lengths[:, None], 0)

    def make(*n):
        return (torch.randn(2, 8), torch.tensor(n))

    check_executorch(Model(masked), make, [(8, 3), (1, 8), (8, 8)])


@pytest.mark.slow
def test_executorch_subsampled_audio():
    """Subsampled frames and their padding mask are planned for the longest input."""
    pytest.importorskip("executorch")

    def encode(conv, x, length):
        y = conv(x)
        return y * (torch.arange(y.shape[2]) < (length[:, None, None] - 1) // 2)

    def make(n):
        return (torch.randn(1, 4, n), torch.tensor([n - 1]))

    frames = Dim("frames", min=8, max=200)
    check_executorch(Model(encode, nn.Conv1d(4, 4, 3, 2)), make, [50, 8, 9, 200], {2: frames}, None)


@pytest.mark.slow
def test_executorch_pad_to_fixed_length():
    """Zeros that fill an input up to 16 are planned for the shortest input."""
    pytest.importorskip("executorch")
    model = Model(lambda x: torch.cat([x, x.new_zeros(16 - x.shape[0], 3) + 1]))
    check_executorch(
        model, lambda n: torch.randn(n, 3), [6, 2, 14, 1], {0: Dim("n", min=1, max=14)}
    )


@pytest.mark.slow
def test_executorch_upsample_by_float_scale():
    """A size that comes from a float scale is planned for the largest input."""
    pytest.importorskip("executorch")
    model = Model(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear") + 1)
    height = Dim("h", min=4, max=32)
    check_executorch(model, lambda h: torch.randn(1, 2, h, 6), [8, 4, 5, 32], {2: height})
