import gc
import inspect
import threading
import weakref

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import dimwise.torch
from dimwise.errors import InputError
from dimwise.torch import fit
from dimwise.torch.install import fingerprints, registry
from dimwise.torch.install.patch_set import get_qualified_name
from support.torch_models import export, size
from support.torch_snapshot import find_differences, snapshot_torch


@pytest.fixture
def before():
    with dimwise.torch.enabled():  # imports all that the patches need
        pass
    return snapshot_torch()


def test_uninstall_restores_torch_exactly(before):
    dimwise.torch.install()
    installed = snapshot_torch()
    dimwise.torch.install()
    assert find_differences(before, installed) and not find_differences(installed, snapshot_torch())
    dimwise.torch.uninstall()
    dimwise.torch.uninstall()
    assert not find_differences(before, snapshot_torch())


def test_the_context_manager_nests_and_survives_errors():
    with pytest.raises(KeyError), dimwise.torch.enabled():
        with dimwise.torch.enabled():
            pass
        assert dimwise.torch.is_installed()
        raise KeyError
    assert not dimwise.torch.is_installed()


@pytest.mark.parametrize("change", ["missing", "other parameters", "other body"])
def test_an_incompatible_torch_is_not_modified(before, change):
    with pytest.MonkeyPatch.context() as patch:
        if change == "missing":
            patch.delattr(ShapeEnv, "get_pruned_guards")
        elif change == "other parameters":
            patch.setattr(ShapeEnv, "get_pruned_guards", lambda self, other: [])
        else:
            patch.setattr(ShapeEnv, "get_pruned_guards", lambda self, symints: [])
        with pytest.raises(
            dimwise.torch.UnsupportedTorchError,
            match=r"supported: 2\.16\.0\): .*get_pruned_guards.*, and patch '.*No patch was",
        ):
            dimwise.torch.install()
    assert not dimwise.torch.is_installed()
    assert not find_differences(before, snapshot_torch())


def test_an_incompatible_optional_patch_is_skipped(monkeypatch, capsys):
    def replacement(self):
        raise NotImplementedError

    monkeypatch.setattr(ShapeEnv, "_make_data_dependent_error", replacement)
    with dimwise.torch.enabled():
        assert ShapeEnv._make_data_dependent_error is replacement
        assert list(dimwise.torch.summary().skipped) == ["explain.errors"]
        assert "skipped explain.errors" in str(dimwise.torch.summary())
    assert fit.main([]) == 1
    assert "explain.errors is incompatible" in capsys.readouterr().out


def test_a_changed_private_api_stops_only_the_exporter(monkeypatch, capsys):
    monkeypatch.setattr(torch.export._trace, "_ignore_backend_decomps", lambda: None)
    with dimwise.torch.enabled():
        with pytest.raises(dimwise.torch.UnsupportedTorchError, match="_backend_decomps differs"):
            dimwise.torch.export(torch.nn.ReLU(), (torch.ones(3),))
    assert fit.main([]) == 1
    assert "_ignore_backend_decomps has changed; see exporter" in capsys.readouterr().out


def collect_members():
    dependencies, errors = fit.collect_dependencies()
    assert not errors
    return {name: member for group in dependencies.values() for name, member in group.items()}


def test_every_dependency_has_a_recorded_fingerprint():
    actual = {name: fingerprints.compute_fingerprint(m) for name, m in collect_members().items()}
    expected = fingerprints.load_tested_releases()[fit.RELEASE]
    assert actual == expected, "run python -m dimwise.torch.fit --record"


def test_a_fingerprint_covers_the_whole_function():
    for name, member in collect_members().items():
        if (text := fingerprints.get_source(member)) and "lambda" not in text.partition("\n")[0]:
            assert text.startswith(inspect.getsource(getattr(member, "fget", member))), name


def test_wrappers_are_stacked_in_the_declared_order():
    patch_sets = registry.prepare_installation(()).patch_sets
    wrappers = {}
    for patch, patch_set in zip(registry.list_patches(), patch_sets, strict=True):
        for key in {(id(c.owner), get_qualified_name(c.owner, c.name)) for c in patch_set.changes}:
            wrappers.setdefault(key, []).append(patch.name)
    actual = {name: patches for (_, name), patches in wrappers.items() if len(patches) > 1}
    assert actual == registry.WRAPPER_ORDER


def test_patches_are_skipped_by_name_or_package():
    with dimwise.torch.enabled(skip=["speed", "inductor.blocks"]):
        assert {"speed.fake_cache", "inductor.blocks"} <= dimwise.torch.summary().skipped.keys()
        program = export(lambda x: x[: x.shape[0] // 2] * 2, torch.ones(8), Dim("n", min=4, max=99))
        assert program.module()(torch.ones(5)).tolist() == [2, 2]
        with pytest.raises(InputError, match="already installed"):
            dimwise.torch.install(skip=["explain"])
    with pytest.raises(InputError, match=r"no patch is named sped; .*speed\.fake_cache"):
        dimwise.torch.install(skip=["sped"])
    assert not dimwise.torch.is_installed()


def test_a_bad_record_path_changes_nothing(tmp_path):
    with pytest.raises(OSError):
        dimwise.torch.install(record=tmp_path / "absent" / "queries.jsonl")
    assert not dimwise.torch.is_installed()


def test_values_and_facts_outlive_the_plugin():
    env = ShapeEnv()
    with dimwise.torch.enabled():
        n, a, b = size(env, "n", 6), env.create_unbacked_symint(), env.create_unbacked_symint()
        twice = 2 * n + 1
        torch._check(a < b)
    assert str(twice - 1) == f"2*{n}" and bool(a <= b)
    assert bool(n == 6) and str(twice) == "13"
    with dimwise.torch.enabled():
        assert (twice + n).node.maybe_as_int() == 19


def test_the_plugin_keeps_no_shape_env_alive(plugin):
    env = ShapeEnv()
    n, u = size(env, "n", 12), env.create_unbacked_symint()
    torch._check(u < n // 2)
    assert n % 4 == 0 and u < n
    reference = weakref.ref(env)
    del env, n, u
    for method in vars(ShapeEnv).values():  # torch's own caches hold it
        getattr(method, "cache_clear", lambda: None)()
    gc.collect()
    assert reference() is None


def test_threads_with_their_own_shape_envs_agree(plugin):
    def record_answers(results):
        env = ShapeEnv()
        n = size(env, "n", 40)
        results += [bool((n + k) // 8 * 8 > n - 3) for k in range(30)]
        results.append(env.format_guards())

    expected, results = [], [[] for _ in range(8)]
    record_answers(expected)
    threads = [threading.Thread(target=record_answers, args=(result,)) for result in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [expected] * 8
