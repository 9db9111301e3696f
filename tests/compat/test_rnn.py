"""`apex.RNN` and `apex.reparameterization`, against torch's modules in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.layers.oracle import assert_near, assert_same_maths, compiled, doubles, each_dtype, randn
from tests.training import backward, initialize, mlp

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

THEIR_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "w_ho": "weight_hr"}
THEIR_NAMES.update(b_ih="bias_ih", b_hh="bias_hh")


def torchs_twin(kind, stack, **options):
    """Returns it, and its parameters in the order of the stack's."""
    if kind in ("ReLU", "Tanh"):
        kind, options = "RNN", {**options, "nonlinearity": kind.lower()}
    twin, params = getattr(nn, kind)(3, 5, 2, **options).double(), []
    for name, param in stack.named_parameters():
        _, layer, key = name.split(".")
        params.append(getattr(twin, f"{THEIR_NAMES[key]}_l{layer}"))
        params[-1].detach().copy_(param.detach())
    return twin, params


@each_dtype
@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("LSTM", {"output_size": 4}, {"proj_size": 4}),
        ("GRU", {"batch_first": True}, {"batch_first": True}),
        ("ReLU", {"bias": False}, {"bias": False}),
        ("Tanh", {}, {}),
    ],
)
def test_a_stack_is_torchs_and_keeps_its_state_between_calls(kind, ours, theirs, dtype, apex):
    stack, x = getattr(apex.RNN, kind)(3, 5, 2, **ours).to(dtype), randn(6, 6, 3, dtype=dtype)
    (twin, params), (wide,) = torchs_twin(kind, stack, **theirs), doubles([x])
    time = int(stack.batch_first)
    (first, _), (second, states) = map(stack, x.split([4, 2], time))
    expected, last = twin(wide)
    assert_near(list(map(torch.stack, states)), last if kind == "LSTM" else [last], dtype)
    y = torch.cat([first, second], time)
    assert_same_maths(y, [x, *stack.parameters()], expected, [wide, *params], dtype)


def test_an_mlstm_is_an_lstm_cell_given_the_product(apex):
    stack, x = apex.RNN.mLSTM(3, 5, 1), randn(4, 2, 3)
    wide, w_ih, w_hh, b_ih, b_hh, w_mih, w_mhh = leaves = doubles([x, *stack.parameters()])
    weights = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    h = c = torch.zeros(2, 5).double()
    outputs = []
    for step in wide:
        product = (step @ w_mih.T) * (h @ w_mhh.T)
        h, c = torch.func.functional_call(nn.LSTMCell(3, 5), weights, (step, (product, c)))
        outputs.append(h)
    assert_same_maths(compiled(stack)(x)[0], [x, *stack.parameters()], torch.stack(outputs), leaves)


def test_both_directions_are_independent_stacks(apex):
    both, x = apex.RNN.LSTM(3, 5, 2, bidirectional=True), torch.randn(4, 2, 3)
    ahead, (h_ahead, _) = torchs_twin("LSTM", both.fwd)[0](x.double())
    back, (h_back, _) = torchs_twin("LSTM", both.bckwrd)[0](x.double().flip(0))
    expected = torch.cat([ahead, back.flip(0)], 2)
    y, (h, _) = both(x)
    assert_near([y, torch.stack(h)], [expected, torch.cat([h_ahead, h_back], 2)])
    both.reset_hidden(2)
    _, (every_h, _) = both(x, collect_hidden=True)
    assert_near([torch.stack([layers[-1] for layers in every_h])], [expected])
    assert {"fwd.rnns.0.w_ih", "rnns.1.rnns.1.b_hh"} <= set(both.state_dict())


def test_the_state_is_managed_as_in_apex_and_moves_with_the_module(apex):
    stack, x = apex.RNN.GRU(3, 5, 2, dropout=1.0), torch.randn(4, 2, 3)
    with pytest.raises(RuntimeError, match="no state to detach"):
        stack.detach_hidden()
    y, _ = stack(x)
    assert y[:, 0].equal(y[:, 1])  # the dropout between the layers left nothing of the input
    stack.init_hidden(2)
    stack.detach_hidden()
    (h,) = stack.double().rnns[1].hidden
    assert (h.equal(y[-1].double()), h.requires_grad, h.dtype) == (True, False, torch.float64)
    y, _ = stack.eval()(x.double())
    assert not y[:, 0].equal(y[:, 1])
    assert stack(x[:, :0].double())[0].shape == (4, 0, 5)
    with pytest.raises(ValueError, match="takes no output_size"):
        apex.RNN.GRU(3, 5, 1, output_size=4)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_weight_normed_mlstm_trains_under_amp(level, apex):
    model, x = apex.RNN.mLSTM(3, 5, 2), torch.randn(4, 2, 3)
    twin = apex.reparameterization.apply_weight_norm(copy.deepcopy(model).double())
    apex.reparameterization.apply_weight_norm(model, hook_child=False)
    optimizer, oracle = (torch.optim.SGD(each.parameters(), 1) for each in (model, twin))
    initialize(model, optimizer, opt_level=level, loss_scale=128)
    for _ in range(2):
        backward(model(x)[0].float().mean(), optimizer)
        twin(x.double())[0].mean().backward()
        for module, each in ((model, optimizer), (twin, oracle)):
            each.step()
            each.zero_grad()
            module.detach_hidden()
    assert_near(list(model.parameters()), list(twin.parameters()), torch.float16)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_is_torchs_and_never_stale(dim, apex):
    conv, x = nn.Conv1d(3, 4, 2), randn(2, 3, 5)
    twin, before = parametrizations.weight_norm(copy.deepcopy(conv).double(), dim=dim), conv(x)
    model = apex.reparameterization.apply_weight_norm(nn.Sequential(conv), "0.weight", dim)
    assert_near([model(x)], [before])
    assert list(conv.state_dict()) == ["bias", "weight_g", "weight_v"]
    for ours, theirs in zip(conv.parameters(), twin.parameters()):
        theirs.detach().copy_(nn.init.normal_(ours).detach())
    expected = twin(x.detach().double())
    assert_same_maths(model(x), list(conv.parameters()), expected, list(twin.parameters()))
    apex.reparameterization.remove_weight_norm(model, "0.weight")
    assert (sorted(conv.state_dict()), conv.weight.requires_grad) == (["bias", "weight"], True)
    assert_near([model(x)], [expected])


def test_weight_norm_takes_a_whole_tree_and_gives_it_back(apex):
    norms, model = apex.reparameterization, nn.Sequential(nn.Embedding(3, 4), nn.LSTM(4, 5), mlp())
    model.register_buffer("table", torch.ones(2, 2))
    keys, tokens = set(model.state_dict()), torch.tensor([2, 0])
    before = model[:2](tokens)[0]
    norms.apply_weight_norm(model)
    assert {"0.weight", "table", "1.weight_hh_l0_g", "2.0.weight_v"} <= set(model.state_dict())
    assert_near([model[:2](tokens)[0]], [before])
    with pytest.raises(ValueError, match="no reparameterization of 'other'"):
        norms.remove_weight_norm(model, "other")
    assert set(norms.remove_weight_norm(model).state_dict()) == keys
    assert_near([model[:2](tokens)[0]], [before])
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match=r"0\.weight is tied"):
        norms.apply_weight_norm(tied)
