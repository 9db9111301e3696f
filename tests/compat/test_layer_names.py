"""The extension modules and autograd classes of the layers, against float64 torch."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.usefixtures("apex")

EPS, SCALE, SHAPE = 0.01, 0.3, (3, 7)


def close(actual, expected, tolerance=1e-4):
    actual = [x.double() for x in actual]
    torch.testing.assert_close(actual, list(expected), rtol=tolerance, atol=tolerance)


def doubles(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


@pytest.mark.parametrize("efficient", [(), (True,)], ids=["from input", "from output"])
@pytest.mark.parametrize("affine", ["", "_affine"])
@pytest.mark.parametrize("kind", ["", "rms_"], ids=["layer", "rms"])
def test_the_norm_extension_gives_statistics_and_gradients(kind, affine, efficient):
    extension = import_module("fused_layer_norm_cuda")
    x, dy = torch.randn(2, 2, 5, *SHAPE) + 1
    params = [torch.rand(SHAPE) + 1, torch.randn(SHAPE)][: (1 if kind else 2) if affine else 0]
    y, *statistics = getattr(extension, f"{kind}forward{affine}")(x, SHAPE, *params, EPS)
    saved = y if efficient else x
    given = [None, statistics[1]] if efficient and not kind else statistics
    backward = getattr(extension, f"{kind}backward{affine}")
    grads = backward(dy, *given, saved, SHAPE, *params, EPS, *efficient)

    leaves = doubles(x, *params)
    mean = 0 if kind else leaves[0].mean((2, 3), keepdim=True)
    invvar = ((leaves[0] - mean).square().mean((2, 3), keepdim=True) + EPS).rsqrt()
    weight, bias = (*leaves[1:], *(1, 0)[len(params) :])
    expected = (leaves[0] - mean) * invvar * weight + bias
    close([y, *statistics], [expected, *(s.flatten() for s in ([] if kind else [mean]) + [invvar])])
    close(grads if affine else [grads], torch.autograd.grad(expected, leaves, dy.double()))


def test_the_norm_extension_picks_dtypes_and_checks_what_backward_gets():
    extension = import_module("fused_layer_norm_cuda")
    x, weight = torch.randn(4, 8), torch.ones(8).half()
    assert extension.forward_affine_mixed_dtypes(x, [8], weight, weight, EPS)[0].dtype is torch.half
    assert extension.rms_forward_affine_mixed_dtypes(x, [8], weight, EPS)[0].dtype is torch.half
    _, mean, invvar = extension.forward(x, [8], EPS)
    with pytest.raises(RuntimeError, match="one element for each of its rows"):
        extension.backward(x, mean, invvar[:3], x, [8], EPS)
    with pytest.raises(ValueError, match="only with memory_efficient"):
        extension.backward(x, None, invvar, x, [8], EPS)


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("scaled_softmax_cuda", "ScaledSoftmax"),
        ("scaled_masked_softmax_cuda", "ScaledMaskedSoftmax"),
        ("generic_scaled_masked_softmax_cuda", "GenericScaledMaskedSoftmax"),
        ("scaled_upper_triang_masked_softmax_cuda", "ScaledUpperTriangMaskedSoftmax"),
    ],
)
def test_a_softmax_extension_and_its_class_match_torch(module, function, apex):
    x, dy = torch.randn(2, 2, 3, 9, 9).half()
    hidden, mask = torch.zeros(9, 9, dtype=torch.bool), []
    if "triang" in module:
        x, dy, hidden = x.flatten(0, 1), dy.flatten(0, 1), (~hidden).triu(1)
    elif "masked" in module:
        hidden = torch.rand(2, 1, 9, 9) < 0.3
        mask = [hidden]
    (leaf,) = doubles(x)
    expected = (leaf * SCALE).masked_fill(hidden, -torch.inf).softmax(-1)
    expected = [expected, *torch.autograd.grad(expected, leaf, dy.double())]

    extension = import_module(module)
    y = extension.forward(x.requires_grad_(), *mask, torch.tensor(SCALE))
    assert not y.requires_grad
    close([y, extension.backward(dy, y, torch.tensor(SCALE))], expected, 1e-3)
    y = getattr(apex.transformer.functional.fused_softmax, function).apply(x, *mask, SCALE)
    close([y, *torch.autograd.grad(y, x, dy)], expected, 1e-3)
    with pytest.raises(RuntimeError, match="the forward's shape"):
        extension.backward(dy[:1], y, SCALE)


def test_the_rows_per_block_are_apexs():
    per_block = import_module("scaled_masked_softmax_cuda").get_batch_per_block
    assert [per_block(1, keys, 1, 1) for keys in (8, 17, 128, 129)] == [32, 8, 8, 4]


@pytest.mark.parametrize("bias", [0, 1])
def test_the_dense_functions_match_torch(bias, apex):
    x, *params = (torch.randn(shape) for shape in [(5, 4), (6, 4), (3, 6), (6,), (3,)])
    h, w1, w2, b1, b2 = doubles(x, *params)
    layers = F.linear(F.linear(h, w1, b1 * bias).sigmoid(), w2, b2 * bias).sigmoid()
    close([apex.mlp.MlpFunction.apply(bias, 2, x, *params[: 2 + 2 * bias])], [layers])
    block = F.linear(F.gelu(F.linear(h, w1, b1), approximate="tanh"), w2, b2)
    function = apex.fused_dense.FusedDenseGeluDenseFunc
    close([function.apply(x, params[0], params[2], params[1], params[3])], [block])


@pytest.mark.parametrize("efficient", [(), (True,)])
def test_the_norm_classes_take_memory_efficient_or_not(efficient, apex):
    tensors = [x.requires_grad_() for x in (torch.randn(4, 8), torch.rand(8) + 1, torch.randn(8))]
    leaves, dy = doubles(*tensors), torch.randn(4, 8)
    expected = F.layer_norm(leaves[0], [8], *leaves[1:], EPS)
    expected = [expected, *torch.autograd.grad(expected, leaves, dy.double())]
    affine = apex.normalization.fused_layer_norm.FusedLayerNormAffineFunction
    fast = apex.contrib.layer_norm.layer_norm.FastLayerNormFN
    for y in (affine.apply(*tensors, (8,), EPS, *efficient), fast.apply(*tensors, EPS, *efficient)):
        close([y, *torch.autograd.grad(y, tensors, dy)], expected)


def test_the_weight_gradient_accumulates_in_fp32():
    x, dy, total = torch.randn(2, 3, 4).half(), torch.randn(2, 3, 5).half(), torch.ones(5, 4)
    import_module("fused_weight_gradient_mlp_cuda").wgrad_gemm_accum_fp32(x, dy, total)
    close([total], [1 + torch.einsum("abo,abi->oi", dy.double(), x.double())], 1e-5)


def test_apex_c_flattens_into_one_tensor_and_back_into_views():
    extension = import_module("apex_C")
    tensors = [torch.arange(6.0).view(2, 3).t(), torch.ones(1)]
    flat = extension.flatten(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 1]
    first, _ = extension.unflatten(flat, tensors)
    flat += 1
    assert first.equal(tensors[0] + 1)


def test_a_scripts_own_function_can_delegate_both_halves(apex):
    class Delegating(torch.autograd.Function):
        forward = staticmethod(apex.mlp.MlpFunction.forward)
        backward = staticmethod(apex.mlp.MlpFunction.backward)

    net, x = apex.mlp.MLP([4, 3, 2], activation="sigmoid"), torch.randn(5, 4)
    net.biases[0].requires_grad_(False)
    leaves = [x.requires_grad_(), *net.weights, net.biases[1]]
    delegated = Delegating.apply(net.bias, net.activation, x, *net.weights, *net.biases)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (delegated, net(x))))
