"""What the layers keep for backward, and tensors whose memory is gone."""

import pytest
import torch

from apex_adapt import layers, profiler
from tests.layers.samples import SAMPLES, each_sample


def kept_for_backward(run):
    kept = {}

    def pack(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        run()
    return sum(kept.values())


def test_the_layers_of_a_language_model_keep_nothing_that_they_can_do_without():
    x, table = torch.randn(2, 3, 4, 8, requires_grad=True), torch.randn(4, 8)
    assert kept_for_backward(lambda: layers.swiglu(x)) == x.nbytes
    assert kept_for_backward(lambda: layers.geglu(*x.chunk(2, -1))) == x.nbytes
    assert kept_for_backward(lambda: layers.fused_add_rms_norm(x, x, None)) == x.nbytes + 24 * 4
    assert (
        kept_for_backward(lambda: layers.apply_rotary_pos_emb(x, x, table, table)) == table.nbytes
    )


@pytest.mark.parametrize("name", ["rms_norm", "efficient_layer_norm", "add_layer_norm"])
def test_a_frozen_norm_makes_no_gradient_for_its_parameters(name, each_backend, profile_keys):
    def bytes_of_backward():
        with profiler.profile(torch.nn.Identity()) as report:
            (dx,) = torch.autograd.grad(function(*inputs).square().sum(), inputs[0])
        return dx, sum(op.bytes for op in report.ops if op.name.endswith("norm_backward"))

    profile_keys(strict=True)
    function, inputs = SAMPLES[name](torch.float32)
    trained_dx, trained = bytes_of_backward()
    parameters = [x.requires_grad_(False) for x in inputs if x.dim() < inputs[0].dim()]
    frozen_dx, frozen = bytes_of_backward()
    assert trained - frozen == sum(parameter.nbytes for parameter in parameters) > 0
    assert torch.equal(frozen_dx, trained_dx)


@each_sample
@pytest.mark.parametrize("missing", ["all", "one element"])
def test_an_input_whose_storage_is_too_short_is_refused(sample, missing, each_backend):
    for index in range(len(sample(torch.float32)[1])):
        function, inputs = sample(torch.float32)
        storage = inputs[index].untyped_storage()
        storage.resize_(0 if missing == "all" else storage.nbytes() - 4)
        with pytest.raises(RuntimeError, match=r"freed or shrunk|out of bounds for storage"):
            function(*inputs)


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "cross_entropy", "unreduced_head_loss"])
def test_storage_that_is_freed_before_backward_is_refused(name):
    function, inputs = SAMPLES[name](torch.float32)
    total = function(*inputs).sum()
    inputs[-1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        total.backward()


def test_so_are_freed_labels_masks_and_views_with_gaps_and_in_a_compiled_graph():
    def shrunk(x, nbytes=0):
        x.untyped_storage().resize_(nbytes)
        return x

    x = torch.ones(4, 4)
    compiled = torch.compile(layers.swiglu, backend="aot_eager", fullgraph=True)
    compiled(x)
    for call in (
        lambda: layers.softmax_cross_entropy(x, shrunk(torch.ones(4).long())),
        lambda: layers.scaled_masked_softmax(x[None, None], shrunk(x[None, None] > 0), 1.0),
        lambda: layers.swiglu(shrunk(torch.ones(4, 8)[:, 4:], 4 * 31)),
        lambda: compiled(shrunk(x.clone())),
    ):
        with pytest.raises(RuntimeError, match="freed or shrunk"):
            call()
    assert layers.swiglu(shrunk(torch.ones(4, 8)[:, :4], 4 * 28)).shape == (4, 2)
