import copy
import json

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from apex_adapt.sparsity import ASP, Pruner, create_mask
from tests.layers.oracle import assert_near
from tests.sparsity.test_permute import Trap
from tests.training import assert_identical, backward, initialize

PRUNED = ("0", "2")


@pytest.fixture(autouse=True)
def forget_asps_model(monkeypatch):
    for name in ("_pruner", "_permutes", "_permutation_file"):
        monkeypatch.setattr(ASP, name, getattr(ASP, name))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))


def loss(model, step):
    x = torch.randn(4, 16, generator=torch.Generator().manual_seed(step))
    return model(x.to(model[0].weight.dtype)).float().square().mean()


def train(model, optimizer, steps, level=None):
    for step in steps:
        optimizer.zero_grad()
        if level:
            backward(loss(model, step), optimizer)
        else:
            loss(model, step).backward()
        optimizer.step()


def test_training_with_masks_is_training_the_masked_function():
    model, twin = network(), network().double()
    optimizer, oracle = (torch.optim.SGD(x.parameters(), 0.1, 0.9) for x in (model, twin))
    pruner = Pruner(model)
    pruner.attach(optimizer)
    pruner.prune()
    masks = {f"{name}.weight": create_mask(twin[int(name)].weight) for name in PRUNED}
    for step in range(3):
        train(model, optimizer, [step])
        masked = {name: twin.get_parameter(name) * mask for name, mask in masks.items()}
        x = torch.randn(4, 16, generator=torch.Generator().manual_seed(step)).double()
        oracle.zero_grad()
        torch.func.functional_call(twin, masked, x).square().mean().backward()
        oracle.step()
    expected = [x * masks.get(name, 1) for name, x in twin.named_parameters()]
    assert_near(list(model.parameters()), expected)
    assert_near([x.grad for x in model.parameters()], [x.grad for x in twin.parameters()])


# The optimizer, its options, amp's level and the model's dtype.
SETUPS = {
    "stock": (torch.optim.Adam, {}, None, torch.float32),
    "stock at O2": (torch.optim.Adam, {}, "O2", torch.float32),
    "fused at O1": (optimizers.FusedAdam, {}, "O1", torch.float32),
    "fused at O2": (optimizers.FusedLAMB, {}, "O2", torch.float32),
    "own masters": (optimizers.FusedAdam, {"master_weights": True}, None, torch.float16),
}


def start(setup):
    kind, options, level, dtype = SETUPS[setup]
    model = network().to(dtype)
    optimizer, pruner = kind(model.parameters(), lr=0.01, **options), Pruner(model, restorable=True)
    if level:
        initialize(model, optimizer, opt_level=level, loss_scale=128)
    pruner.attach(optimizer)
    return model, optimizer, pruner, level


def widest_weights(model, optimizer):
    state = model.state_dict()
    masters = [optimizer.state.get(model[int(x)].weight, {}).get("master_param") for x in PRUNED]
    return [state[f"{x}.weight"] if m is None else m for x, m in zip(PRUNED, masters)]


@pytest.mark.parametrize("setup", SETUPS)
def test_masks_hold_against_old_momentum_in_the_masters_and_after_a_resume(setup):
    model, optimizer, pruner, level = start(setup)
    train(model, optimizer, range(2), level)
    pruner.prune(permute=True)
    train(model, optimizer, [2], level)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    def finish(model, optimizer):
        train(model, optimizer, [3], level)
        optimizer.param_groups[0]["lr"] = 1e-9  # too little to show in a 16-bit weight
        train(model, optimizer, [4], level)
        weights = [x.clone() for x in widest_weights(model, optimizer)]
        for name, weight in zip(PRUNED, weights):
            mask = saved[0][f"{name}.__weight_mma_mask"]
            assert (mask.view(-1, 4).sum(1) == 2).all()
            assert (weight != 0).equal(mask)
            assert (model[int(name)].weight != 0).equal(mask)
        return weights

    expected = finish(model, optimizer)
    amp.reset()
    model, optimizer, pruner, level = start(setup)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert pruner.is_pruned()
    assert_identical(finish(model, optimizer), expected)


@pytest.mark.parametrize("setup", SETUPS)
def test_restoring_gives_back_every_bit(setup):
    model, optimizer, pruner, level = start(setup)
    train(model, optimizer, range(2), level)
    dense = [x.clone() for x in widest_weights(model, optimizer)]
    for _ in range(2):
        pruner.prune()
        assert_identical(widest_weights(model, optimizer), [x * create_mask(x) for x in dense])
    pruner.restore()
    assert_identical(widest_weights(model, optimizer), dense)
    assert not pruner.is_pruned()


def test_asp_selects_weights_as_apex_does_and_takes_subclasses():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(8, 16))

    model = nn.ModuleDict(
        {
            "attention": nn.MultiheadAttention(16, 2),
            "volume": nn.Conv3d(16, 8, 2),
            "gate": Gate(),
            "odd": nn.Linear(12, 8),
            "frozen": nn.Linear(16, 8).requires_grad_(False),
            "spared": nn.Linear(16, 8),
        }
    )
    assert not ASP.already_init_asp_model()
    options = {"disallowed_layer_names": ["spared"], "custom_layer_dict": {Gate: ["table"]}}
    with pytest.warns(UserWarning, match=r"^odd\.weight will stay dense"):
        ASP.init_model_for_pruning(model, "m4n2_2d_best", allow_permutation=False, **options)
    assert (ASP.already_init_asp_model(), ASP.is_sparsity_enabled()) == (True, False)
    ASP.compute_sparse_masks()
    assert ASP.is_sparsity_enabled()
    assert [key for key in model.state_dict() if "mma" in key] == [
        "attention.__in_proj_weight_mma_mask",
        "attention.out_proj.__weight_mma_mask",
        "volume.__weight_mma_mask",
        "gate.__table_mma_mask",
    ]
    assert ((model.gate.table != 0).view(2, 4, 16).sum(1) == 2).all()
    for again in (ASP.compute_sparse_masks, ASP.restore_pruned_weights):
        with pytest.raises(RuntimeError, match="allow_recompute_mask=True"):
            again()
    with pytest.raises(RuntimeError, match="has a mask already"):
        ASP.init_model_for_pruning(model)


def test_prune_trained_model_permutes_prunes_and_can_save_the_orders(tmp_path):
    model, dense = network(), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="no model yet"):
        ASP.init_optimizer_for_pruning(optimizer)
    ASP.set_permutation_saving_params(True, True, tmp_path / "orders")
    ASP.prune_trained_model(model, optimizer)
    order = json.loads((tmp_path / "orders/permutations.json").read_text())["2.weight"]["1"]
    expected = dense[2].weight[:, order]
    assert model[2].weight.equal(expected * create_mask(expected))
    train(model, optimizer, [0])
    assert (model[2].weight != 0).equal(create_mask(expected).bool())


def test_asp_prunes_an_untraceable_model_with_a_warning_and_a_given_function():
    model = Trap(lambda self, h, x, extra: h if x.sum() > 0 else x)
    model.first = nn.Linear(16, 8)
    ASP.init_model_for_pruning(model, lambda w: w > 0, allowed_layer_names=["first"])
    expected = model.first.weight.relu()
    with pytest.warns(UserWarning, match="cannot be permuted.*allow_permutation=False"):
        ASP.compute_sparse_masks()
    assert model.first.weight.equal(expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"exclude": ["haed"]}, "no module 'haed' to exclude.*'head'"),
        ({"include": ["head", "body.1"]}, "no module 'body.1' to include"),
        ({"exclude": ["body"]}, r"List its layers instead: \['body.0'\]"),
    ],
)
def test_a_name_that_would_do_nothing_is_refused(names, message):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(16, 8)), "head": nn.Linear(16, 8)})
    with pytest.raises(ValueError, match=message):
        Pruner(model, **names)
    assert not list(model.buffers())


def test_a_shared_layer_is_excluded_by_either_name():
    shared = nn.Linear(16, 16)
    assert Pruner(nn.Sequential(shared, nn.Linear(16, 16), shared), exclude=["2"]).pruned == [
        "1.weight"
    ]
