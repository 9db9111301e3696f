import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import apex_adapt
from apex_adapt import layers
from apex_adapt.layers._fuse import _recompute
from examples.tiny_llama import TinyLlama
from tests.backends.npu import simulator

pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")


@pytest.mark.parametrize("watched", ["up", "down"])  # The other is not called as a module.
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_is_proved_on_the_device_and_makes_its_results_again(
    autocast, watched, use_profile, monkeypatch
):
    def gradients(model):
        seen = []
        getattr(model.blocks[0].mlp, watched).register_forward_pre_hook(
            lambda _, args: seen.append(StorageWeakRef(args[0].untyped_storage()))
        )
        with torch.autocast("npu", torch.float16, enabled=autocast):
            loss = model(tokens, tokens).loss
        is_freed = seen[0].expired()
        return is_freed, [x.cpu() for x in torch.autograd.grad(loss, list(model.parameters()))]

    if "chip=Ascend910A" in apex_adapt.explain():
        pytest.skip("torch_npu's own attention fails on the simulated 910A")
    if simulator.device and torch.__version__ < "2.8":
        pytest.skip("torch_npu 2.7.1 makes its causal mask where the simulator cannot see it")
    use_profile("strict: false")
    monkeypatch.setattr(_recompute, "_LEAST_ELSEWHERE", 1)
    plain, tokens = TinyLlama(11, 32, 48, layers=1, heads=2).npu(), torch.randint(11, (2, 4)).npu()
    ours, keeping = copy.deepcopy(plain), copy.deepcopy(plain)
    layers.fuse_layers(ours)
    layers.fuse_layers(keeping, recompute=False)
    is_freed, actual = gradients(ours)
    assert is_freed
    assert "unfused module" not in apex_adapt.explain()
    assert_close(actual, gradients(keeping)[1], rtol=0, atol=0)
    assert_close(actual, gradients(plain)[1], rtol=0.02, atol=1e-3)
