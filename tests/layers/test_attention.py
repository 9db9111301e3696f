import math
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from apex_adapt import layers
from apex_adapt.layers import _packed_attention
from tests.layers.oracle import assert_matches, assert_near, compiled, each_dtype, randn
from tests.training import backward, initialize

WIDTH, HEADS, BATCH = 15, 3, 2


def randomized(module):
    for param in module.parameters():
        nn.init.normal_(param, 0.1, 0.3)
    return module


def torch_attention(state, query, key, **masks):
    """`nn.MultiheadAttention`'s function, with apex's state dict brought into its layout."""

    def stacked(kind):
        names = (f"in_proj_{kind}", f"in_proj_{kind}_q", f"in_proj_{kind}_kv")
        found = [state[x] for x in (*names, *(f"{part}_{kind}" for part in "qkv")) if x in state]
        parts = [x.unflatten(0, (HEADS, -1, WIDTH // HEADS)).transpose(0, 1) for x in found]
        return torch.cat(parts).flatten(0, 2) if parts else None

    norm = [x for name, x in state.items() if name.startswith("lyr_nrm")]
    x = F.layer_norm(query, [WIDTH], *norm) if norm else query
    memory = x if key is None else key
    inner = stacked("weight"), stacked("bias"), None, None, False, 0.0
    outer = state["out_proj_weight"], state.get("out_proj_bias")
    y, _ = F.multi_head_attention_forward(x, memory, memory, WIDTH, HEADS, *inner, *outer, **masks)
    return query + y if norm else y


def compare(module, dtype, *sequences, compiles=False, **masks):
    names, params = zip(*module.named_parameters())
    hidden = {name: x.double() if x.is_floating_point() else x != 0 for name, x in masks.items()}

    def oracle(*tensors):
        query, key = (*tensors[len(params) :], None)[:2]
        return torch_attention(dict(zip(names, tensors)), query, key, **hidden)

    def ours(*_):
        result, weights = (compiled(module) if compiles else module)(
            sequences[0], sequences[-1], sequences[-1], **masks
        )
        assert weights is None
        return result

    assert_matches(ours, oracle, *params, *sequences, dtype=dtype)


def padding(keys):
    return (torch.arange(keys) >= torch.tensor([[keys], [2]])).byte()


@each_dtype
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": True, "include_norm_add": True},
        {"bias": True, "include_norm_add": True, "impl": "default"},
    ],
    ids=["plain", "fast norm", "default norm"],
)
def test_both_modules_match_torchs(dtype, options):
    query, key = randn(5, BATCH, WIDTH, dtype=dtype), randn(7, BATCH, WIDTH, dtype=dtype)
    causal = torch.ones(5, 7, dtype=torch.bool).triu(1)
    for separate in (False, True):
        module = layers.SelfMultiheadAttn(WIDTH, HEADS, separate_qkv_params=separate, **options)
        compare(randomized(module).to(dtype), dtype, query, key_padding_mask=padding(5))
    module = randomized(layers.EncdecMultiheadAttn(WIDTH, HEADS, **options)).to(dtype)
    compare(module, dtype, query, key, attn_mask=causal)
    compare(module, dtype, query, key, attn_mask=causal, key_padding_mask=padding(7))


@pytest.mark.parametrize("additive", [False, True])
def test_the_path_with_dropout_has_the_same_maths(additive):
    module = layers.SelfMultiheadAttn(WIDTH, HEADS, dropout=1e-12, mask_additive=additive)
    mask = torch.randn(BATCH, 5) if additive else padding(5)
    compare(randomized(module), torch.float32, randn(5, BATCH, WIDTH), key_padding_mask=mask)


def test_an_additive_mask_is_added_also_when_compiled():
    module = layers.SelfMultiheadAttn(WIDTH, HEADS, 0, True, True, mask_additive=True)
    x, mask = randn(5, BATCH, WIDTH), torch.randn(BATCH, 5)
    compare(randomized(module), torch.float32, x, compiles=True, key_padding_mask=mask)


def test_the_keys_and_the_initial_values_are_apexs():
    def shapes(module):
        return {name: tuple(x.shape) for name, x in module.state_dict().items()}

    out = {"out_proj_weight": (64, 64), "out_proj_bias": (64,)}
    packed = layers.SelfMultiheadAttn(64, 2, bias=True, include_norm_add=True)
    norm = {"lyr_nrm_gamma_weights": (64,), "lyr_nrm_beta_weights": (64,)}
    assert shapes(packed) == {"in_proj_weight": (192, 64), "in_proj_bias": (192,), **out, **norm}
    separate = layers.SelfMultiheadAttn(64, 2, separate_qkv_params=True)
    assert list(shapes(separate)) == ["q_weight", "k_weight", "v_weight", "out_proj_weight"]
    encdec = layers.EncdecMultiheadAttn(64, 2, bias=True, include_norm_add=True, impl="default")
    weights = {"in_proj_weight_q": (64, 64), "in_proj_weight_kv": (128, 64)}
    biases = {"in_proj_bias_q": (64,), "in_proj_bias_kv": (128,)}
    norm = {"lyr_nrm.weight": (64,), "lyr_nrm.bias": (64,)}
    assert shapes(encdec) == {**weights, **biases, **out, **norm}
    for weight in (packed.in_proj_weight, encdec.in_proj_weight_kv, separate.q_weight):
        assert weight.abs().max().item() == pytest.approx(math.sqrt(3 / 64), rel=0.01)


def test_dropout_follows_is_training_and_not_the_mode():
    module, x = layers.SelfMultiheadAttn(WIDTH, HEADS, 0.5).eval(), randn(5, BATCH, WIDTH)
    plain = torch_attention(module.state_dict(), x, None)
    assert_near([module(x, x, x, is_training=False)[0]], [plain])
    assert not torch.allclose(module(x, x, x)[0], plain, atol=0.1)
    dropped = layers.SelfMultiheadAttn(WIDTH, HEADS, 1.0, bias=True, include_norm_add=True)
    assert randomized(dropped)(x, x, x)[0].equal(x)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_attention_trains_under_amp(level):
    module = randomized(layers.SelfMultiheadAttn(WIDTH, HEADS, 0, True, True))
    x, optimizer = torch.randn(5, BATCH, WIDTH), torch.optim.SGD(module.parameters(), 1)
    state = {name: x.detach().double().requires_grad_() for name, x in module.named_parameters()}
    torch_attention(state, x.double(), None).square().mean().backward()
    initialize(module, optimizer, opt_level=level, loss_scale=128)
    backward(module(x, x, x)[0].square().mean(), optimizer)
    optimizer.step()
    expected = [x - x.grad for x in state.values()]
    assert_near(list(module.state_dict().values()), expected, torch.float16)


def test_an_empty_batch_gives_an_empty_result():
    module, x = layers.SelfMultiheadAttn(WIDTH, HEADS), randn(5, 0, WIDTH)
    y, _ = module(x, x, x, key_padding_mask=torch.zeros(0, 5))
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape


def test_attention_names_a_wrong_argument():
    module, x = layers.EncdecMultiheadAttn(WIDTH, HEADS), randn(5, BATCH, WIDTH)
    additive = layers.SelfMultiheadAttn(WIDTH, HEADS, mask_additive=True)
    for call, message in (
        (lambda: layers.SelfMultiheadAttn(WIDTH, 4), "num_heads=4 must divide"),
        (lambda: layers.SelfMultiheadAttn(WIDTH, HEADS, impl="quick"), "impl is 'quick'"),
        (lambda: module(x[0], x, x), r"query must be \[time, batch, 15\]"),
        (lambda: module(x, x[:, :1], x), "key one of 1"),
        (lambda: module(x, x, x, torch.zeros(5, BATCH)), "key_padding_mask must be"),
        (lambda: additive(x, x, x, padding(5)), "must hold floats"),
        (lambda: additive(x, x, x, attn_mask=torch.zeros(5, 5)), "leave attn_mask out"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@each_dtype
@pytest.mark.parametrize("kind", ["none", "hiding", "additive"])
def test_the_masked_softmax_matches_torch_and_drops_out(dtype, kind):
    added = torch.randn(BATCH, 7).to(dtype)
    mask = {"none": None, "hiding": padding(7), "additive": added}[kind]
    if kind != "additive":
        added = torch.zeros(BATCH, 7).masked_fill(padding(7).bool() & (kind == "hiding"), -math.inf)

    def ours(x, training=False):
        return layers.fast_mask_softmax_dropout_func(
            training, HEADS, x, mask, kind == "additive", 0.5
        )

    x = randn(BATCH * HEADS, 5, 7, dtype=dtype)
    assert_matches(ours, lambda x: (x + added.repeat_interleave(HEADS, 0)[:, None]).softmax(-1), x)
    dropped, plain = ours(x, True), ours(x)
    assert_near([dropped], [2 * plain * (dropped != 0)], dtype)
    assert 0.3 < (dropped != 0).sum() / (plain != 0).sum() < 0.7


LENGTHS = [3, 0, 5, 1]


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def block_diagonal_attention(qkv):
    q, k, v = qkv[: sum(LENGTHS)].unbind(1)
    owner = torch.repeat_interleave(torch.tensor(LENGTHS))
    scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    weights = scores.masked_fill(owner[:, None] != owner, -math.inf).softmax(-1)
    return F.pad(torch.einsum("hij,jhd->ihd", weights, v), (0, 0, 0, 0, 0, len(qkv) - len(q)))


@each_dtype
@pytest.mark.parametrize("on_host", [True, False], ids=["one by one", "padded"])
def test_packed_attention_stays_within_each_sequence(dtype, on_host, monkeypatch):
    monkeypatch.setattr(_packed_attention, "is_on_host", lambda _: on_host)
    qkv = randn(sum(LENGTHS) + 2, 3, 2, 7, dtype=dtype)
    assert_matches(
        lambda x: layers.packed_attention(x, offsets(LENGTHS), 6), block_diagonal_attention, qkv
    )
    assert not layers.packed_attention(qkv, offsets(LENGTHS), 6, dropout=1.0).any()
    assert layers.packed_attention(qkv[:0], offsets([]), 6).shape == (0, 2, 7)


def test_packed_attention_compiles_and_still_checks_its_lengths():
    attend, qkv = compiled(layers.packed_attention), randn(sum(LENGTHS), 3, 2, 7)
    assert_matches(lambda x: attend(x, offsets(LENGTHS), 5), block_diagonal_attention, qkv)
    with pytest.raises(RuntimeError, match="lengths in cu_seqlens must be"):
        attend(qkv, offsets([3, 0, 6, 0]), 5)
    for wrong, message in (
        ([1, 9], "0 at first"),
        ([0, 10], "tokens"),
        ([0, 4, 3], r"\[1\] is -1"),
    ):
        with pytest.raises(IndexError, match=message):
            layers.packed_attention(qkv, torch.tensor(wrong), 10)
