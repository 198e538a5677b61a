"""`export_calls`, and `verify` and `warm_up` with recorded calls."""

import pytest
import torch
from torch.export.pt2_archive._package import load_pt2

import dimwise.torch
from dimwise import InputError
from dimwise.torch import UnsupportedCallError
from support.cached_decoder import Cache, Decoder, generate_scores

REQUESTS = (1, 1), (4, 3), (2, 40)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Decoder()


@pytest.fixture(scope="module")
def calls(model):
    with dimwise.torch.record_calls(model) as calls:
        generate_scores(model, 2, 2)
        generate_scores(model, 3, 6)
    calls.set_max(batch=8)
    return calls


@pytest.fixture(scope="module")
def exported(calls):
    return dimwise.torch.export_calls(calls)


def check_generations(run, model):
    for request in REQUESTS:
        (actual, cache), (expected, expected_cache) = (
            generate_scores(function, *request) for function in (run, model)
        )
        torch.testing.assert_close(
            (actual, cache), (expected, expected_cache), rtol=1e-4, atol=1e-3
        )
        assert type(cache["seen"]) is int


def test_module_updates_the_cache_as_the_model_does(exported, model):
    check_generations(exported.module(), model)


def test_a_tensor_that_the_model_writes_in_place_keeps_its_identity(exported):
    state = torch.zeros(8, 2).T
    cache = Cache(torch.ones(2, 3, 8), state, 3)
    with torch.no_grad():
        exported.module()(torch.ones(2, 1, dtype=torch.long), cache, torch.ones(2, 4))
    assert cache.state is state
    assert state.count_nonzero() == 16


def test_flat_names(exported):
    signature = exported.programs["model_1"].graph_signature
    assert signature.user_inputs == ("tokens", "cache_keys", "cache_state", "cache_seen", "mask")
    assert signature.user_outputs == (
        "scores",
        "new_cache_keys",
        "new_cache_seen",
        "new_cache_state",
    )


def test_archive_stores_each_weight_once(exported, model, tmp_path):
    exported.save(path := tmp_path / "model.pt2")
    assert path.stat().st_size < 1.9 * model.embed.weight.nbytes
    check_generations(exported.module(runtimes=load_pt2(path).exported_programs), model)


def test_onnxruntime(exported, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    sessions = {
        name: onnxruntime.InferenceSession(
            torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
        )
        for name, program in exported.programs.items()
    }
    check_generations(exported.module(runtimes=sessions), model)


@pytest.mark.slow
def test_executorch():
    class UncountedDecoder(Decoder):
        """Has no dynamic integer input, which ExecuTorch does not accept."""

        def forward(self, tokens, cache, mask):
            result = super().forward(tokens, cache, mask)
            cache.seen = 0
            return result

    exir, runtime = map(pytest.importorskip, ["executorch.exir", "executorch.runtime"])
    with dimwise.torch.record_calls(model := UncountedDecoder()) as calls:
        generate_scores(model, 2, 2)
        generate_scores(model, 3, 6)
    calls.set_max(batch=8, length=64, keys_length=4, mask_length=65)
    exported = dimwise.torch.export_calls(calls)
    buffers = {n: exir.to_edge(p).to_executorch().buffer for n, p in exported.programs.items()}
    loaded = {name: runtime.Runtime.get().load_program(data) for name, data in buffers.items()}
    methods = {name: program.load_method("forward") for name, program in loaded.items()}
    check_generations(exported.module(runtimes=methods), model)


@pytest.mark.slow
def test_aotinductor(exported, model):
    paths = {n: torch._inductor.aoti_compile_and_package(p) for n, p in exported.programs.items()}
    packages = {name: torch._inductor.aoti_load_package(path) for name, path in paths.items()}
    check_generations(exported.module(runtimes=packages), model)


def test_replace_modules(exported, model):
    with exported.replace_modules(), pytest.raises(UnsupportedCallError):
        generate_scores(model, 9, 2)
    generate_scores(model, 9, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": None}, "mask is None; expected a tensor of float32 and rank 2"),
        ({"mask": torch.ones(2, 9)}, "is 9; expected 4, by mask_length == seen . 1 at seen=3"),
        ({"mask": torch.ones(1, 4)}, r"mask.shape\[0\] is 1; expected 2, as tokens.shape\[0\]"),
        ({"tokens": torch.ones(2, 2).long()}, r"tokens.shape\[1\] is 2; expected 1"),
        ({"cache": Cache(torch.ones(2, 3, 8), torch.ones(2, 8), 3, {"window": 5})}, "is 5"),
    ],
)
def test_unsupported_call_says_what_differs(exported, changes, message):
    cache = Cache(torch.ones(2, 3, 8), torch.ones(2, 8), 3)
    kwargs = {"tokens": torch.ones(2, 1).long(), "cache": cache, "mask": torch.ones(2, 4)}
    with pytest.raises(UnsupportedCallError, match=message):
        exported.module()(**kwargs | changes)
    assert cache.seen == 3


def test_verify(exported, model, calls):
    assert {"batch": 1, "length": 1} in dimwise.torch.verify(exported, calls["model"])

    def run_with_wrong_counter(tokens, cache, mask):
        result = model(tokens, cache, mask)
        cache.seen = min(cache.seen, 5)
        return result

    with pytest.raises(dimwise.torch.VerificationError, match="new_cache_seen"):
        dimwise.torch.verify(run_with_wrong_counter, model, calls["model_1"])
    with pytest.raises(InputError, match=r"pass calls\['model'\]"):
        dimwise.torch.verify(exported.programs["model"], calls)


def test_warm_up(plugin, model, calls):
    compiled = torch.compile(model, dynamic=True, backend="eager")
    dimwise.torch.warm_up(compiled, calls)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_generations(compiled, model)


def test_no_recorded_call():
    with dimwise.torch.record_calls(model := torch.nn.ReLU()) as calls:
        model.forward(torch.ones(1))
    with pytest.raises(InputError, match="no call was recorded"):
        dimwise.torch.export_calls(calls)
