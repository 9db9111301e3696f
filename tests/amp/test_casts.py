import copy
import pickle
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from apex_adapt import amp
from tests.training import assert_identical, backward, build, initialize, mlp

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

# Each takes a 16-bit matrix and an fp32 one.
CALLS = {
    "matmul": lambda h, f: f @ f,
    "linear": lambda h, f: F.linear(f, f),
    "einsum": lambda h, f: torch.einsum("ij,jk", f, h),
    "mv": lambda h, f: f.mv(f.diag()),
    "addr": lambda h, f: f.addr(f.diag(), h.diag()),
    "conv": lambda h, f: F.conv1d(f.unsqueeze(0), f.unsqueeze(2)),
    "softmax": lambda h, f: h.softmax(0),
    "softmax_dtype": lambda h, f: h.softmax(0, dtype=h.dtype),
    "log_softmax": lambda h, f: F.log_softmax(h, 0),
    "sum": lambda h, f: h.sum(),
    "sum_dim": lambda h, f: h.sum(0),
    "sum_dtype": lambda h, f: h.sum(dtype=h.dtype),
    "sum_int": lambda h, f: h.long().sum(),
    "cumsum": lambda h, f: h.cumsum(0),
    "exp": lambda h, f: h.exp(),
    "exp_in_place": lambda h, f: h.exp_(),
    "exp_fp64": lambda h, f: h.double().exp(),
    "pow": lambda h, f: h**2,
    "rpow": lambda h, f: 2**h,
    "norm": lambda h, f: h.norm(),
    "layer_norm": lambda h, f: F.layer_norm(h, [4], f.diag()),
    "group_norm": lambda h, f: F.group_norm(h, 2),
    "softplus": lambda h, f: F.softplus(h),
    "mse": lambda h, f: F.mse_loss(h, h),
    "addcmul": lambda h, f: h.addcmul(h, f),
    "dot": lambda h, f: h.diag().dot(f.diag()),
    "dot_half": lambda h, f: h.diag().dot(h.diag()),
    "cat": lambda h, f: torch.cat([h, f]),
    "tanh": lambda h, f: h.tanh(),
    "add": lambda h, f: h + h,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_cpu_casts_as_cuda_autocast_does(name):
    """The oracle is torch's own CUDA autocast, run on fake tensors."""
    with FakeTensorMode():
        operands = [torch.empty(4, 4, dtype=dtype, device="cuda") for dtype in (F16, F32)]
        torch.set_autocast_enabled("cuda", True)
        try:
            expected = CALLS[name](*operands).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    initialize(mlp())
    assert CALLS[name](torch.rand(4, 4).half(), torch.rand(4, 4).requires_grad_()).dtype == expected


def test_every_op_of_cuda_autocast_has_a_rule_on_the_cpu():
    initialize(mlp())
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith("aten::")]
    missing = [op for op in ops if has_kernel(op, "AutocastCUDA") > has_kernel(op, "AutocastCPU")]
    internal = ("aten::_convolution", "aten::_thnn", "aten::_scaled", "aten::cudnn", "aten::_cudnn")
    assert [op for op in missing if not op.startswith(internal)] == []


def test_a_sum_beyond_fp16s_range_is_right():
    initialize(mlp())
    assert torch.full((100,), 1000.0, dtype=F16).sum() == 100_000


def test_binary_cross_entropy_runs_in_fp32():
    initialize(mlp())
    p, y = torch.rand(5).half(), torch.rand(5)
    loss = nn.BCELoss()(p, y)
    with amp.disable_casts():
        assert_identical(loss, F.binary_cross_entropy(p.float(), y))


def test_a_profile_moves_ops_between_lists(write_profile):
    casts = "casts: {half: [softmax, tanh], float: [mm, sigmoid], promote: exp}"
    initialize(mlp(), profile=write_profile(f"extends: cpu\n{casts}"))
    h, f = torch.ones(2, 2).half(), torch.ones(2, 2, requires_grad=True)
    results = f.softmax(0), f.tanh(), h.mm(h), h.sigmoid(), h.exp()
    assert [x.dtype for x in results] == [F16, F16, F32, F32, F16]


def matmul_dtype():
    return (torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)).dtype


DATA = torch.rand(2, 4, 4) * 2000
HOST_MATHS = {
    "matmul": lambda: DATA @ DATA,
    "einsum": lambda: torch.einsum("bij,bkj->ik", DATA, DATA),
    "conv": lambda: F.conv1d(DATA, DATA),
    "cov": lambda: torch.cov(DATA[0]),
    "grid": lambda: F.affine_grid(DATA[:, :2, :3], [2, 1, 5, 5], align_corners=True),
    "attention": lambda: F.scaled_dot_product_attention(DATA, DATA, DATA),
    "frozen": lambda: mlp().requires_grad_(False)(DATA.view(-1)[:30].view(5, 6)),
}


@pytest.mark.parametrize("name", HOST_MATHS)
def test_plain_data_outside_the_model_stays_fp32(name):
    expected = HOST_MATHS[name]()
    model = initialize(mlp())
    model(torch.ones(2, 6))
    assert_identical(HOST_MATHS[name](), expected)


def test_outside_the_model_16_bit_operands_gradients_and_torchs_own_blocks_narrow():
    initialize(mlp())
    x = torch.ones(2, 2)
    assert [(x @ y).dtype for y in (x.half(), x.bfloat16(), nn.Parameter(x))] == [F16, BF16, F16]
    with torch.autocast("cpu", BF16):
        assert (x @ x).dtype == BF16


@pytest.mark.parametrize("compiled", [False, True])
def test_each_model_has_its_own_dtype_even_if_frozen(compiled):
    models = [mlp().requires_grad_(False), mlp()]
    for model, half in zip(models, (BF16, F16)):
        initialize(model, half_dtype=half)
    x = torch.randn(4, 6) * 1e6
    run = torch.compile(models[0], backend="aot_eager", fullgraph=True) if compiled else models[0]
    for way in (run, models[0].forward, models[0][0], copy.deepcopy(models[0])):
        assert (way(x).dtype, way(x).isfinite().all()) == (BF16, True)
    assert models[1](x).dtype == F16
    with amp.disable_casts():
        assert run(x).dtype == F32
    torch._dynamo.reset()


def test_a_models_matmuls_call_no_python(write_profile):
    class Power(nn.Module):
        def forward(self, x, count):
            for _ in range(count):
                x = x @ x
            return x

    def python_calls(count):
        events = []
        sys.setprofile(lambda frame, event, arg: events.append(event))
        result = model(torch.eye(2), count)
        sys.setprofile(None)
        assert result.dtype == F16
        return events.count("call")

    model = initialize(Power(), profile=write_profile("extends: cpu\nwiden_half_matmul: false"))
    assert python_calls(20) <= python_calls(1)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_layer_inside_the_model_costs_two_python_calls(opt_level):
    def python_calls(count, enabled):
        model = nn.Sequential(*(nn.PReLU() for _ in range(count)))
        initialize(model, opt_level=opt_level, enabled=enabled)(torch.eye(2))
        events = []
        sys.setprofile(lambda frame, event, arg: events.append(event))
        model(torch.eye(2))
        sys.setprofile(None)
        amp.reset()
        return events.count("call")

    ours, stock = (
        python_calls(11, enabled) - python_calls(1, enabled) for enabled in (True, False)
    )
    assert ours - stock <= 2 * 10


def test_higher_order_ops_work_at_o1():
    model, x = initialize(mlp()), torch.randn(4, 6)

    def step(x):
        return checkpoint(model[0], x, use_reentrant=False), x @ x.T

    results = torch.compile(step, backend="aot_eager", fullgraph=True)(x)
    assert [result.dtype for result in results] == [F16, F32]
    torch._dynamo.reset()


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_at_o1_exports(strict):
    class Affine(nn.Linear):
        def forward(self, x):
            return x @ self.weight + self.bias

    model, x = initialize(Affine(3, 3)), torch.randn(2, 3)
    assert_identical(torch.export.export(model, (x,), strict=strict).module()(x), model(x))


def test_a_model_at_o1_is_pickled_as_plain_torch():
    assert b"apex_adapt" not in pickle.dumps(initialize(mlp()))


def test_disable_casts_nests_survives_errors_and_is_per_thread():
    with amp.disable_casts():  # before initialize
        assert matmul_dtype() == F32
    initialize(mlp())
    with amp.disable_casts():
        with amp.disable_casts():
            pass
        assert matmul_dtype() == F32
    with pytest.raises(KeyError), amp.disable_casts():
        raise KeyError
    thread = threading.Thread(target=amp.disable_casts().__enter__)
    thread.start()
    thread.join()
    assert matmul_dtype() == F16


def test_casts_are_off_in_backward_and_in_the_step_but_on_in_a_closure():
    model, seen = nn.Linear(2, 2), {}
    optimizer = build("AdamW", model.parameters())
    model.weight.register_hook(lambda _: seen.update(backward=matmul_dtype()))
    optimizer.register_step_post_hook(lambda *_: seen.update(step=matmul_dtype()))
    initialize(model, optimizer)

    def closure():
        seen["closure"] = matmul_dtype()
        backward(model(torch.ones(2)).sum(), optimizer)

    optimizer.step(closure)
    assert seen == {"closure": F16, "backward": F32, "step": F32}


def test_casts_are_off_in_forked_data_workers():
    initialize(mlp())
    loader = DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: str(matmul_dtype())
    )
    assert list(loader) == ["torch.float32"]


def test_a_layer_used_twice_and_once_without_grad_gets_every_gradient():
    model, x = nn.Linear(3, 1, bias=False), torch.tensor([1.0, 2.0, 3.0])
    optimizer = build("AdamW", model.parameters())
    initialize(model, optimizer)
    with torch.no_grad():
        model(x)
    backward((model(x) + model(2 * x)).sum(), optimizer)
    assert_identical(model.weight.grad[0], 3 * x)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_gradients(opt_level, reentrant):
    class Net(nn.Module):
        def __init__(self, run):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.run = nn.Linear(4, 8), run
            self.rest = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(1))

        def forward(self, x):
            return self.run(self.rest, self.first(x))

    def grads(model):
        optimizer = build("FusedAdam", model.parameters())
        initialize(model, optimizer, opt_level=opt_level)
        backward(model(torch.arange(8.0).view(2, 4))[:, 0].sum(), optimizer)
        return [param.grad for param in amp.master_params(optimizer)]

    checkpointed = Net(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_identical(grads(checkpointed), grads(Net(lambda f, x: f(x))))


def dtypes(*args, **kwargs):
    return [x.dtype for x in (args[0], *args[1], *kwargs.values())]


@pytest.mark.parametrize("half", [F16, BF16])
def test_the_decorators_cast_only_while_o1_is_on(half):
    h, f, d, i = (torch.ones(1, dtype=t) for t in (half, F32, torch.float64, torch.int64))
    given = [half, F32, torch.float64, torch.int64]
    decorated = [wrap(dtypes) for wrap in (amp.half_function, amp.float_function)]
    promoted = amp.promote_function(dtypes)
    assert decorated[0](h, [f, d], k=i) == given
    initialize(mlp(), half_dtype=half)
    assert decorated[0](h, [f, d], k=i) == [half, half, *given[2:]]
    assert decorated[1](h, [f, d], k=i) == promoted(h, [f, d], k=i) == [F32, F32, *given[2:]]
    assert promoted(h, [h]) == [half, half]
    assert (
        amp.float_function(lambda x: x[None] @ x)(f.requires_grad_()).dtype == half
    )  # casts stay on inside
    with amp.disable_casts():
        assert decorated[0](h, [f, d], k=i) == given


@pytest.mark.parametrize("before", [True, False])
def test_a_registered_function_beats_the_lists_until_reset(before):
    class Layer(nn.Module):
        def forward(self, x):
            return x

        @staticmethod
        def static(x):
            return x

    library, originals = types.ModuleType("library"), (F.softmax, torch.mm)
    library.pair = lambda a, b: (a.dtype, b.dtype)
    if not before:
        initialize(mlp())
    amp.register_half_function(F, "softmax")
    amp.register_float_function(torch, "mm")
    amp.register_float_function(torch.Tensor, "matmul")
    amp.register_half_function(Layer, "forward")
    amp.register_half_function(Layer, "static")
    amp.register_promote_function(library, "pair")
    if before:
        initialize(mlp(), user_cast_preferred=True)
    h, f = torch.ones(2, 2).half(), torch.ones(2, 2)
    results = F.softmax(f, 0), torch.mm(h, h), h.matmul(h), Layer()(f), Layer().static(f)
    assert [x.dtype for x in results] == [F16, F32, F32, F16, F16]
    assert library.pair(h, f) == (F32, F32)
    amp.reset()
    assert (F.softmax, torch.mm) == originals
    assert "matmul" not in vars(torch.Tensor)
    with pytest.raises(ValueError, match="No function named nothing"):
        amp.register_half_function(torch, "nothing")


def test_verbosity_2_prints_each_cast(capsys):
    amp.initialize(nn.Identity(), opt_level="O1", verbosity=2)
    capsys.readouterr()
    assert F.linear(torch.ones(2, 2), torch.ones(2, 2).half()).exp().dtype is F32
    assert capsys.readouterr().out == "Float->Half (linear)\nHalf->Float (exp)\n"
