"""What stays in fp32 inside a 16-bit model: buffers, chosen modules and chosen inputs."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp, layers
from tests.training import assert_identical, backward, batch, build, initialize, mlp, train

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
halves = pytest.mark.parametrize("half_dtype", [F16, BF16])
duplicates = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)


def at_o2(model, half_dtype=BF16, **options):
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, **{"opt_level": "O2", "half_dtype": half_dtype, **options})
    return optimizer


class Buffered(nn.Module):
    """Two layers with `use(self, hidden)` between them."""

    def __init__(self, use):
        super().__init__()
        self.first, self.last, self.use = nn.Linear(8, 8), nn.Linear(8, 2), use
        self.register_buffer("row", torch.rand(8) + 0.5)
        self.register_buffer("square", torch.randn(8, 8) / 3, persistent=False)
        self.register_buffer("scalar", torch.tensor(0.3))
        self.register_buffer("exact", torch.rand(8, dtype=torch.float64))

    def forward(self, x):
        return self.last(self.use(self, self.first(x)))


def add_row(self, h):
    return h + self.row


def rotate(self, h):
    positions = torch.arange(len(h), dtype=self.row.dtype)
    return (h * torch.einsum("i,j->ij", positions, self.row).cos()) @ self.first.weight


def assign(self, h):
    h = h.clone()
    h[0], h[torch.tensor([1, 2])] = self.row, self.square[:2]
    return h.add_(self.row)


def regrown(self, h):
    self.register_buffer("row", torch.arange(8.0).sin().to(self.row.dtype))
    return h + self.row


def added_to(self, h):
    with torch.no_grad():
        positions = self.square.index_select(0, torch.arange(4))
    positions += h
    return positions


USES = {
    "add": add_row,
    "scale": lambda self, h: self.scalar * (1 - self.row) * h / self.row,
    "same_shape": lambda self, h: F.layer_norm(h + self.square[:4], (8,), self.first.bias),
    "matmul": lambda self, h: h @ self.square.T,
    "slice": lambda self, h: F.linear(h, self.square[None].to(h.device)[0].detach(), self.row),
    "mask": lambda self, h: F.linear(h, self.first.weight * self.square),
    "lookup": lambda self, h: F.embedding(torch.arange(4), self.square),
    "cat": lambda self, h: torch.cat([h[:3], self.row[None]]) @ self.first.weight,
    "lerp": lambda self, h: torch.lerp(h, self.row, 0.25),
    "where": lambda self, h: torch.where(self.row > 1, h, self.row),
    "attention": lambda self, h: F.scaled_dot_product_attention(h, self.square, self.square),
    "double": lambda self, h: h * self.exact.type_as(h),
    "rotate": rotate,
    "assign": assign,
    "regrown": regrown,
    "weight": lambda self, h: (h + self.row).to(self.first.weight.dtype) @ self.first.weight.t(),
    "added_to": added_to,
    "dtype": lambda self, h: torch.ones(4, 8, dtype=self.row.dtype) @ self.first.weight + h,
    "scatter": lambda self, h: h.scatter_add(0, torch.zeros(1, 8).long(), self.row[None]),
    "grid": lambda self, h: sum(torch.meshgrid(h[:, 0], self.row, indexing="ij")),
    "pairs": lambda self, h: torch.cartesian_prod(h[0, :2], self.row[:2]).view(1, 8),
    "solve": lambda self, h: torch.cholesky_solve(h.T, self.row.diag() + 1).T,
    "fused": lambda self, h: layers.fused_rms_norm_affine(h, self.row, (8,), 1e-5),
}


@halves
@pytest.mark.parametrize("use", USES)
def test_a_buffer_meets_activations_and_weights_with_no_edit(use, half_dtype):
    model, x = Buffered(USES[use]), torch.randn(4, 8)
    expected = model(x)
    optimizer = at_o2(model, half_dtype)
    actual = model(x)
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(actual, expected, rtol=0, atol=8 * torch.finfo(half_dtype).eps)
    backward(actual.sum(), optimizer)
    optimizer.step()
    assert not amp.last_step_skipped(optimizer)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the compiler traces no tensor subclass")
@pytest.mark.parametrize("use", ["add", "same_shape", "slice", "rotate", "weight"])
def test_a_buffer_does_the_same_when_compiled(use):
    model, x = Buffered(USES[use]), torch.randn(4, 8)
    at_o2(model)
    assert_identical(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    torch._dynamo.reset()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the compiler traces no tensor subclass")
def test_a_model_with_buffers_exports():
    model, x = Buffered(add_row), torch.randn(4, 8)
    at_o2(model)
    torch.testing.assert_close(
        torch.export.export(model, (x,)).module()(x), model(x), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("size", [1, 2])
def test_a_sum_with_a_buffer_keeps_its_precision_at_any_batch_size(size):
    class Detector(nn.Linear):
        def forward(self, x):
            return self.anchors + super().forward(x)

    model, x = Detector(8, 4), torch.randn(size, 100, 8)
    model.register_buffer("anchors", torch.rand(1, 100, 4) * 1333)
    expected = model(x)
    at_o2(model)
    torch.testing.assert_close(model(x), expected, atol=0.05, rtol=0)


def test_a_layer_takes_an_fp32_tensor_that_the_model_made():
    class Sampler(nn.Sequential):
        def forward(self):
            return super().forward(torch.ones(2, 6))

    model = Sampler(nn.Linear(6, 3))
    expected = model()
    at_o2(model)
    torch.testing.assert_close(model(), expected, atol=0.02, rtol=0)


def test_a_buffer_is_a_plain_tensor():
    model = Buffered(add_row)
    at_o2(model)
    assert {type(x) for x in model.buffers()} == {torch.Tensor}
    nn.init.constant_(model.row, 2.001)
    torch._foreach_mul_([model.row, model.first.weight.data], 0.5)
    assert_identical(model.row, torch.full((8,), 1.0005))


def test_only_the_modules_that_need_the_rules_pay_for_them():
    modes = {}
    model = nn.Sequential(Buffered(add_row), nn.BatchNorm1d(2), nn.Linear(2, 2))
    for name, module in model.named_modules():
        module.register_forward_pre_hook(
            lambda *_, name=name: modes.update({name: torch._C._len_torch_function_stack()})
        )
    at_o2(model)
    model(torch.randn(4, 8))
    assert {name for name, count in modes.items() if count} == {"", "0", "0.last"}
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.randn(4, 7))
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_works(norm):
    model, x = norm(nn.Linear(8, 4)), torch.randn(3, 8)
    oracle = copy.deepcopy(model)
    at_o2(model)
    for _ in range(3):
        torch.testing.assert_close(model(x), oracle(x), atol=0.05, rtol=0)


def test_a_layer_that_checks_dtypes_itself_gets_16_bits():
    model, x = Buffered(lambda self, h: self.rnn(h + self.square[:4])[0]), torch.randn(4, 8)
    model.rnn = nn.GRU(8, 8)
    expected = model(x)
    at_o2(model)
    torch.testing.assert_close(model(x), expected, atol=0.02, rtol=0)


def in_place(self, mean):
    self.row.mul_(0.999).add_(mean.detach(), alpha=0.001)


def by_lerp(self, mean):
    self.row.lerp_(mean.detach(), 0.001)


def by_assignment(self, mean):
    self.row = (0.999 * self.row + 0.001 * mean).detach()


def through_data(self, mean):
    self.row.data = self.row.data + 0.001 * (mean.data - self.row.data)


def by_operator(self, mean):
    self.row += 0.001 * (mean.detach() - self.row)


@pytest.mark.parametrize("update", [in_place, by_lerp, by_assignment, through_data, by_operator])
def test_a_buffer_accumulates_small_updates(update):
    model = Buffered(lambda self, h: update(self, h.mean(0) * 0 + 2) or h * self.row)
    expected = 2 + (model.row - 2) * 0.999**100
    at_o2(model)
    for _ in range(100):
        model(torch.randn(4, 8))
    torch.testing.assert_close(model.state_dict()["row"], expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(3, affine=False, momentum=0.01),
        lambda: nn.InstanceNorm1d(3, affine=True, momentum=0.01, track_running_stats=True),
        lambda: nn.InstanceNorm1d(3, momentum=0.01, track_running_stats=True),
    ],
)
def test_running_statistics_may_pass_the_range_of_fp16(make):
    model, oracle = nn.Sequential(make(), nn.Linear(50, 2)), make().double()
    at_o2(model, F16)
    for _ in range(150):
        x = (torch.randn(4, 3, 50) * 300).half()
        model(x), oracle(x.double())
    assert oracle.running_var.min() > 65504
    torch.testing.assert_close(model[0].running_var, oracle.running_var.float(), rtol=1e-4, atol=0)


def test_a_constant_keeps_its_bits_in_checkpoints_conversions_and_after_reset():
    model = Buffered(add_row)
    expected = {name: x.clone() for name, x in model.named_buffers()}
    at_o2(model)
    model.half().float().bfloat16()
    expected["exact"] = expected["exact"].float()  # as `float()` asked
    file = io.BytesIO()
    torch.save((model.state_dict(), model.row * 2), file)
    saved, doubled = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_identical((saved["row"], doubled), (expected["row"], expected["row"] * 2))
    assert {type(x) for x in saved.values()} == {torch.Tensor}
    assert f"{model.scalar:.4f}" == "0.3000"
    model(torch.randn(4, 8))

    amp.reset()
    assert {type(x) for x in model.buffers()} == {torch.Tensor}
    assert_identical(dict(model.named_buffers()), expected)


@duplicates
def test_a_copy_keeps_its_buffers_precise(duplicate):
    model, x = Buffered(add_row), torch.randn(4, 8)
    at_o2(model, keep_fp32="last")
    twin = duplicate(model).bfloat16()
    assert_identical(
        (twin(x), twin.row, twin.last.weight), (model(x), model.row, model.last.weight)
    )
    assert twin.row.data_ptr() != model.row.data_ptr()


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)) for _ in "ab")
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@pytest.mark.parametrize(
    ("keep_fp32", "kept"),
    [
        (nn.LayerNorm, {"blocks.0.0", "blocks.1.0"}),
        ("head", {"head"}),
        (["blocks.*.1", "embed"], {"embed", "blocks.0.1", "blocks.1.1"}),
        (["1.0"], {"blocks.1.0"}),
        (["blocks"], {"blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1"}),
    ],
)
def test_modules_are_kept_by_type_or_name(keep_fp32, kept):
    model = Blocks()
    original = copy.deepcopy(model)
    optimizer = at_o2(model, keep_fp32=keep_fp32)
    wide = {name for name, x in model.named_parameters() if x.dtype is F32}
    assert wide == {f"{name}.{kind}" for name in kept for kind in ("weight", "bias")}
    torch.testing.assert_close(model(batch(0)[0]), original(batch(0)[0]), atol=0.05, rtol=0)
    losses = train(model, optimizer, [0] * 15)
    assert losses[-1] < losses[0] / 2
    amp.reset()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_kept_head_computes_and_returns_fp32(opt_level):
    model, hidden = Blocks(), []
    model.head.register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
    at_o2(model, opt_level=opt_level, keep_fp32=["head"])
    actual = model(batch(0)[0])
    with amp.disable_casts():
        assert_identical(actual, F.linear(hidden[0].float(), model.head.weight, model.head.bias))


class Residual(nn.Module):
    get_input_embeddings = None  # as transformers' models have

    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(5, 6), nn.Linear(6, 6)
        self.embed.weight.data *= 1000

    def forward(self, tokens):
        start = self.embed(tokens)
        return start + self.layer(start / 1000) - start


@pytest.mark.parametrize("compiles", [False, True])
def test_a_16_bit_model_has_an_fp32_residual_stream_at_o1(compiles):
    if compiles and torch.__version__ < "2.13":
        pytest.skip("an older compiler may go straight to the embedding's forward")
    model, tokens = Residual().bfloat16(), torch.arange(5)
    expected = copy.deepcopy(model).float()(tokens)
    initialize(model, opt_level="O1")
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
    torch.testing.assert_close(run(tokens).float(), expected, atol=0.03, rtol=0)
    assert {weight.dtype for weight in model.parameters()} == {BF16}
    with amp.disable_casts():
        assert model(tokens).dtype is BF16
    torch._dynamo.reset()


def test_any_other_16_bit_model_may_mix_its_embeddings_with_its_weights():
    model = nn.Sequential(nn.Embedding(5, 6), nn.BatchNorm1d(6)).bfloat16()
    expected = copy.deepcopy(model)(torch.arange(5))
    initialize(model, opt_level="O1")
    torch.testing.assert_close(model(torch.arange(5)), expected)


def test_a_norm_that_turns_autocast_off_takes_that_stream():
    class Norm(nn.LayerNorm):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x)

    model, tokens = nn.Sequential(nn.Embedding(5, 6), Norm(6)).bfloat16(), torch.arange(5)
    model.get_input_embeddings = lambda: model[0]
    expected = copy.deepcopy(model).float()(tokens)
    initialize(model, opt_level="O1")
    torch.testing.assert_close(model(tokens).float(), expected, atol=0.02, rtol=0)


def test_a_module_that_shares_a_kept_weight_is_kept_too():
    model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 6), nn.Linear(6, 5, bias=False))
    model[2].weight = model[0].weight
    expected = model(torch.arange(5))
    at_o2(model, keep_fp32="2")
    assert (model[0].weight.dtype, model[1].weight.dtype) == (F32, BF16)
    torch.testing.assert_close(model(torch.arange(5)), expected, atol=0.05, rtol=0)


class Declaring(nn.Module):
    """Declares its fp32 parts as transformers does. `wo` returns more than fp16 holds."""

    _keep_in_fp32_modules = ("wo",)
    _keep_in_fp32_modules_strict = ("gain",)

    def __init__(self):
        super().__init__()
        self.wi, self.wo, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.norm, self.gain = nn.LayerNorm(6), nn.Parameter(torch.rand(6) + 1)
        self.wo.weight.data *= 1e5

    def forward(self, x):
        return self.head(self.norm(x + self.wo(self.wi(x) * 30)) * self.gain)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("start", [F32, BF16])
def test_a_models_own_fp32_modules_are_honoured(opt_level, start):
    model, x = nn.Sequential(Declaring()).to(start), batch(0)[0]
    expected = copy.deepcopy(model).float()(x)
    if (opt_level, start) == ("O1", BF16):
        model[0].norm.float()
    at_o2(model, F16, opt_level=opt_level)
    assert {model[0].wo.weight.dtype, model[0].gain.dtype} == {F32}
    torch.testing.assert_close(model(x).float(), expected, atol=0.01, rtol=0)


def test_only_the_strict_declaration_holds_in_bf16():
    model = Declaring()
    at_o2(model, BF16)
    assert [name for name, x in model.named_parameters() if x.dtype is F32] == ["gain"]


@pytest.mark.parametrize("storage", [F32, BF16, F16, torch.float8_e4m3fn])
def test_a_quantized_layers_codes_and_scales_keep_their_bytes(storage):
    layer = nn.Linear(4, 4)
    codes = torch.randint(256, (4, 16), dtype=torch.uint8)
    layer.weight = nn.Parameter(codes.clone().view(storage), requires_grad=False)
    layer.scales = nn.Parameter(torch.rand(4), requires_grad=False)
    if storage.itemsize > 1:
        layer.weight.quant_state = {}  # as bitsandbytes marks them
    initialize(layer, opt_level="O2", half_dtype=F16)
    assert (layer.scales.dtype, layer.bias.dtype) == (F32, F16)
    saved = layer.state_dict()["weight"], copy.deepcopy(layer).weight
    amp.reset()
    for weight in (*saved, layer.weight):
        assert_identical(weight.detach().view(torch.uint8), codes)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x, angle=None, timestep=None):
        time = timestep if angle is None else angle
        return self.linear(x + (time[:, None] * torch.logspace(0, -2, 6)).sin())


@pytest.mark.parametrize("by_keyword", [True, False])
@pytest.mark.parametrize("wrap", [lambda x: x, nn.DataParallel])
def test_a_precise_input_is_not_rounded(by_keyword, wrap):
    model, x, time = wrap(Denoiser()), torch.randn(2, 6), torch.tensor([997.3, 998.9])
    expected = model(x, time)
    at_o2(model, keep_fp32_inputs="angle")
    actual = model(x, angle=time) if by_keyword else model(x, time)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("by_keyword", [True, False])
def test_a_time_step_is_not_rounded_by_default(by_keyword, compiled):
    model, x, time = Denoiser(), torch.randn(2, 6), torch.tensor([997.3, 998.9])
    expected = model(x, time)
    initialize(model, None, opt_level="O2", half_dtype=BF16)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    actual = call(x, timestep=time) if by_keyword else call(x, None, time)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)
    torch._dynamo.reset()


class Attention(nn.Linear):
    def forward(self, x, target_mask):
        assert target_mask.dtype is x.dtype
        h = super().forward(x)
        return (h @ h.T + target_mask).softmax(-1) @ h


@halves
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("masked", [-1e9, torch.finfo(F32).min, -torch.inf])
def test_a_mask_is_finite_where_it_was(masked, compiled, half_dtype):
    """The first row is padding, which sees nothing."""
    model, x, mask = Attention(4, 4), torch.randn(3, 4), torch.full((3, 3), masked).triu()
    expected = model(x, mask)
    initialize(model, None, opt_level="O2", half_dtype=half_dtype)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    actual = call(x, mask)
    torch._dynamo.reset()
    assert torch.equal(actual.isfinite(), expected.isfinite())
    torch.testing.assert_close(actual[1:], expected[1:], atol=0.05, rtol=0)


def test_a_masked_row_of_low_scores_stays_finite():
    class Scores(nn.Linear):
        def forward(self, x, mask):
            return (x + mask).softmax(-1)

    model = initialize(Scores(1, 1), opt_level="O2", half_dtype=F16)
    assert model(torch.tensor([-20.0, -300.0]), torch.full((2,), -1e9)).sum() == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_function_has_the_same_rules_in_backward(reentrant):
    def use(self, h):
        return checkpoint(lambda h: (h * self.row) @ self.first.weight, h, use_reentrant=reentrant)

    model, x = Buffered(use), torch.randn(4, 8)
    plain = copy.deepcopy(model)
    plain(x).sum().backward()
    optimizer = at_o2(model, F16)
    backward(model(x).sum(), optimizer)
    torch.testing.assert_close(model.first.weight.grad, plain.first.weight.grad, atol=0.01, rtol=0)


class Regressor(nn.Linear):
    def forward(self, batch, labels=None, **more):
        assert batch["x"].dtype is self.weight.dtype
        wanted = {**batch, **more}.get("box_targets", labels)
        return F.mse_loss(super().forward(batch["x"]), wanted)


@halves
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, y: model({"x": x}, y),
        lambda model, x, y: model({"x": x}, box_targets=y),
        lambda model, x, y: model({"x": x, "box_targets": y}),
    ],
)
def test_a_loss_inside_the_model_gets_its_targets_unrounded(call, half_dtype):
    model, x, y = Regressor(4, 1), torch.randn(2, 4), torch.tensor([[1234.56], [70_123.4]])
    expected = call(model, x, y)
    at_o2(model, half_dtype)
    torch.testing.assert_close(call(model, x, y), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep_fp32": ["haed"]}, ValueError, "'haed', which matches no module"),
        ({"keep_fp32": nn.Conv2d}, ValueError, "Conv2d'>, which matches no module"),
        ({"keep_fp32": [nn.Tanh()]}, TypeError, "module classes or names; got Tanh"),
        ({"keep_fp32_inputs": ["t"]}, ValueError, r"arguments of forward are \['input'\]"),
        ({"keep_fp32_inputs": [1]}, TypeError, "names of arguments; got int"),
    ],
)
def test_a_choice_that_cannot_apply_is_refused(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        at_o2(model, **options)
    assert model[0].weight.dtype is F32


class Island(nn.Linear):
    def forward(self, x):
        with self.region():
            return super().forward(x.float())


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler cannot be told of backward")
@pytest.mark.parametrize(
    ("region", "keep_fp32"),
    [
        (amp.disable_casts, ()),
        (lambda: torch.autocast("cpu", enabled=False), ()),
        (torch.enable_grad, Island),
    ],
)
def test_an_fp32_region_stays_fp32_in_a_compiled_backward(region, keep_fp32):
    model, x = nn.Sequential(Island(4, 1)), torch.full((3, 4), 3.0001)
    model[0].region = region
    optimizer = at_o2(model, F16, opt_level="O1", loss_scale=65536.0, keep_fp32=keep_fp32)
    backward(torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum(), optimizer)
    torch.testing.assert_close(model[0].weight.grad, x.sum(0, keepdim=True))
    torch._dynamo.reset()
    amp.reset()
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"
