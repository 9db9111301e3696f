"""The map, the distribution and the migration page say the same, and what they say is so."""

import pickle
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import apex_adapt
from apex_adapt.compat._map import LACKING, MODULES, VERSION
from tests.training import ROOT, Dot, run_python

PAGE = (ROOT / "docs/migration.md").read_text()
DROPIN = {"PYTHONPATH": str(ROOT / "dropin/src")}


def table(heading):
    """The rows of the first table below `heading`."""
    lines = re.search(rf"(?s)\n#+ {heading}\n.*?\n((?:\|[^\n]*\n)+)", PAGE)[1].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def names(cell):
    return re.findall(r"`([\w.]+)`", cell)


def our_public_objects():
    features = "amp combine layers optimizers parallel profiler.pyprof.nvtx sparsity"
    modules = [import_module(f"apex_adapt.{name}") for name in features.split()]
    return [getattr(module, name) for module in modules for name in module.__all__]


def offered(path):
    members = vars(import_module(path)).items() if path else ()
    return {
        name: x
        for name, x in members
        if name[:2] != "__" and name != "_populate" and x is not sys.modules.get(f"{path}.{name}")
    }


def test_the_page_gives_each_name_its_true_status(apex):
    listed = {
        (path, name): is_ours
        for paths, *cells in table("Names")
        for path in names(paths)
        for is_ours, cell in zip((True, False), cells)
        for name in names(cell)
    }
    ours = set(map(id, our_public_objects()))
    actual = {
        (path, name): id(member) in ours
        for path in MODULES
        for name, member in offered(path).items()
        if offered(path.rpartition(".")[0]).get(name) is not member
    }
    assert listed == actual


def test_the_pages_private_names_exist(apex):
    model = Dot()
    optimizer = apex.optimizers.FusedAdam(model.parameters())
    apex.amp.initialize(model, optimizer, verbosity=0)
    state = apex.amp._amp_state
    owners = [state, state.loss_scalers[0], optimizer._amp_stash, optimizer, optimizer]
    rows = table("Private names")
    assert len(rows) == len(owners)
    for owner, (_, cell, _) in zip(owners, rows):
        assert [
            name for name in names(cell.replace("`options`", "")) if not hasattr(owner, name)
        ] == []


def test_what_is_lacking_says_so_with_the_pages_advice(apex):
    rows = [(name, advice) for parts, advice in table("What is not here") for name in names(parts)]
    assert sorted(name for name, _ in rows) == sorted(LACKING)
    for name, advice in rows:
        parent, _, last = name.rpartition(".")
        assert not hasattr(import_module(parent), last)
        for statement in (f"import {name}.inner", f"from {parent} import {last}"):
            with pytest.raises(ImportError) as error:
                exec(statement)
            assert str(error.value).startswith(f"{name} is not part of apex-adapt")
            assert str(error.value).endswith(f"use {advice.replace('`', '')}.")


def test_an_unknown_name_points_to_the_page(apex):
    with pytest.raises(AttributeError, match=r"apex\.normalization\.Other is not .*migration\.md"):
        apex.normalization.Other  # noqa: B018


def test_the_wrapper_that_apex_moved_says_where_it_is(apex):
    with pytest.raises(ImportError, match=r"use apex\.contrib\.optimizers"):
        from apex.optimizers import FP16_Optimizer  # noqa: F401


def test_a_client_may_ask_whether_a_part_exists(apex):
    assert find_spec("apex.contrib.other") is None
    assert find_spec("apex.contrib.xentropy") is not None


def test_a_norm_that_an_older_apex_pickled_runs(apex):
    plain, x = torch.nn.LayerNorm(4, 0.1), torch.arange(8.0).view(2, 4)
    theirs = b"apex.normalization.fused_layer_norm\nFusedLayerNorm"
    saved = pickle.dumps(plain, 2).replace(b"torch.nn.modules.normalization\nLayerNorm", theirs)
    loaded = pickle.loads(saved)
    assert type(loaded) is apex.normalization.FusedLayerNorm
    torch.testing.assert_close(loaded(x), plain(x))


def test_submodules_and_attributes_give_our_own_objects(apex):
    from apex.normalization.fused_layer_norm import FusedRMSNorm
    from apex.optimizers.fused_adam import FusedAdam

    assert FusedAdam is apex.optimizers.FusedAdam is apex_adapt.optimizers.FusedAdam
    assert FusedRMSNorm is apex.normalization.FusedRMSNorm is apex_adapt.layers.FusedRMSNorm
    assert vars(apex.amp)["scale_loss"] is apex_adapt.amp.scale_loss


def test_the_distribution_has_one_shim_for_each_top_level_name():
    source = ROOT / "dropin/src"
    shims = {path.relative_to(source).parts[0]: path.read_text() for path in source.rglob("*.py")}
    assert {name.replace(".py", "") for name in shims} == {name.split(".")[0] for name in MODULES}
    assert len(set(shims.values())) == 1
    assert f'version = "{VERSION}"' in (ROOT / "dropin/pyproject.toml").read_text()


def test_importing_is_silent_patches_nothing_and_chooses_no_device():
    script = """if True:
        import sys, torch, importlib.util
        owners = torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.cuda
        before = [dict(vars(owner)) for owner in owners]
        installed = importlib.util.find_spec("apex")
        import apex_adapt.compat
        assert importlib.util.find_spec("apex") == installed
        sys.path.insert(0, "dropin/src")
        import apex
        assert not {"apex_adapt.parallel", "torch._dynamo"} & set(sys.modules)
        apex.amp, apex.optimizers, apex.normalization, apex.parallel, apex.fp16_utils
        assert not {"apex_adapt.sparsity", "apex_adapt.compat._contrib"} & set(sys.modules)
        for name in apex_adapt.compat._map.MODULES:
            if "torchsched" in name:  # It imports the compiler, which wraps functions of torch.
                continue
            if name.startswith(("apex.contrib", "apex.RNN", "apex.repar", "apex.par", "apex.tra")):
                importlib.import_module(name)
        assert all(vars(o)[k] is v for o, old in zip(owners, before) for k, v in old.items())
        assert apex_adapt.dispatch._runtime._active is None
        assert not [name for name in sys.modules if name.startswith("apex_adapt_backends")]
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_pyprofs_steps_run_as_modules():
    assert "--csv" in run_python("-m", "apex.pyprof.prof", "--help", env=DROPIN)
