"""A momentum encoder that `initialize` gets follows its student as it does in fp32."""

import copy
import io

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from tests.training import assert_identical, backward, batch, initialize, mlp

M = 0.999


def assign(keys, queries):
    for k, q in zip(keys, queries):
        k.data = k.data * M + q.data * (1 - M)


def foreach(keys, queries):
    torch._foreach_mul_(keys, M)
    torch._foreach_add_(keys, queries, alpha=1 - M)


UPDATES = {
    "assign": assign,
    "add": lambda a, b: [k.data.mul_(M).add_(q.data, alpha=1 - M) for k, q in zip(a, b)],
    "lerp": lambda a, b: [k.lerp_(q, 1 - M) for k, q in zip(a, b)],
    "foreach": foreach,
    "foreach_lerp": lambda a, b: torch._foreach_lerp_(a, b, 1 - M),
}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Linear(6, 8), nn.Parameter(torch.randn(8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.block(self.embed(x) + self.token))


class MoCo(nn.Module):
    """As in the paper's code, the update is inside `forward`."""

    def __init__(self, way="assign", frozen=True):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.query = way, Encoder()
        self.key = copy.deepcopy(self.query).requires_grad_(not frozen)
        with torch.no_grad():
            for weight in self.query.parameters():
                weight.mul_(1.5)

    def forward(self, x):
        with torch.no_grad():
            UPDATES[self.way](list(self.key.parameters()), list(self.query.parameters()))
            key = self.key(x)
        return (self.query(x) - key).square().mean()


def values(module):
    return torch.cat([x.detach().float().flatten() for x in module.parameters()])


def run(model, optimizer, steps=10, backward=backward):
    for step in range(steps):
        optimizer.zero_grad()
        backward(model(batch(step)[0]), optimizer)
        optimizer.step()


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=1e-3)


def assert_follows(key, steps=10):
    plain = MoCo()
    start = values(plain.key)
    run(plain, sgd(plain), steps, lambda loss, _: loss.backward())
    assert (values(key) - values(plain.key)).norm() < 0.02 * (values(plain.key) - start).norm()


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
@pytest.mark.parametrize("way", UPDATES)
def test_a_momentum_encoder_follows(way, opt_level):
    model = MoCo(way)
    run(*initialize(model, sgd(model.query), opt_level=opt_level))
    assert_follows(model.key)


@pytest.mark.parametrize("combine_grad", [False, True])
@pytest.mark.parametrize("storage", [None, "16bit"])
def test_it_may_be_frozen_in_the_optimizer(storage, combine_grad):
    model, options = MoCo(), {"storage": storage} if storage else {}
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1e-3, **options)
    initialize(model, optimizer, opt_level="O2", half_dtype="bfloat16", combine_grad=combine_grad)
    run(model, optimizer)
    assert_follows(model.key)


def test_it_need_not_be_frozen():
    model = MoCo(frozen=False)
    run(*initialize(model, sgd(model.query), opt_level="O2"))
    assert_follows(model.key)


def test_it_follows_whichever_call_brings_the_optimizer():
    model = initialize(MoCo(), opt_level="O2")
    _, optimizer = initialize(model, sgd(model), opt_level="O2")
    assert_identical(values(model.key), values(MoCo().key))
    run(initialize(model, opt_level="O2"), optimizer)
    assert_follows(model.key)


def test_it_follows_in_a_copy_that_trains_on():
    model = MoCo()
    twin, optimizer = copy.deepcopy(initialize(model, sgd(model), opt_level="O2"))
    run(twin, optimizer)
    assert_follows(twin.key)


def test_it_follows_after_taking_the_students_data():
    model = MoCo()
    initialize(model, sgd(model), opt_level="O2")
    model.key.head.weight.data = model.query.head.weight.data.clone()
    assert model.key.head.weight.dtype is torch.float32


def test_it_is_saved_loaded_and_reset_with_every_bit():
    model, resumed, file = MoCo(), MoCo(), io.BytesIO()
    run(*initialize(model, sgd(model), opt_level="O2"))
    torch.save(model.state_dict(), file)
    initialize(resumed, sgd(resumed), opt_level="O2")
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    expected = values(model.key)
    amp.reset()
    assert_follows(resumed.key)
    assert_identical((values(model.key), values(resumed.key)), (expected, expected))
    assert {(type(x), x.dtype) for x in model.parameters()} == {(nn.Parameter, torch.float32)}


@pytest.mark.parametrize("wraps_first", [False, True])
def test_it_follows_under_ddp(wraps_first, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model, wrap = MoCo(), nn.parallel.DistributedDataParallel
        wrapped, optimizer = initialize(
            wrap(model) if wraps_first else model, sgd(model), opt_level="O2"
        )
        run(wrapped if wraps_first else wrap(model), optimizer)
        amp.reset()
    finally:
        torch.distributed.destroy_process_group()
    assert_follows(model.key)


def test_a_teacher_in_the_list_computes_what_its_student_does():
    student, teacher, x = mlp(), mlp().requires_grad_(False), batch(0)[0]
    initialize([student, teacher], sgd(student), opt_level="O2")
    assert {weight.dtype for weight in teacher.parameters()} == {torch.float32}
    assert_identical((teacher(x), teacher[0](x.half())), (student(x), student[0](x.half())))
    assert_identical(teacher.float()(x), mlp()(x))


def test_it_trains_once_it_is_unfrozen():
    def trained(prepare, backward):
        model = nn.Sequential(mlp()[0].requires_grad_(False), nn.Linear(13, 6), nn.Linear(6, 13))
        optimizer = prepare(model, optimizers.FusedSGD(model.parameters(), lr=0.1))
        model.requires_grad_(True)
        backward(model(batch(0)[0]).square().mean(), optimizer)
        optimizer.step()
        return model.state_dict()["0.weight"] - mlp()[0].weight

    ours = trained(lambda *both: initialize(*both, opt_level="O2")[1], backward)
    plain = trained(lambda _, optimizer: optimizer, lambda loss, _: loss.backward())
    assert (ours - plain).norm() < 0.01 * plain.norm()


def test_other_frozen_weights_are_16_bit():
    stack = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    stack[:2].requires_grad_(False)
    unlike, given_half, apart = nn.Linear(5, 4), nn.Linear(4, 4).half(), nn.Linear(4, 4)
    frozen = nn.ModuleList([unlike, given_half, apart]).requires_grad_(False)
    initialize([stack, unlike, given_half], sgd(stack), opt_level="O2")
    initialize(apart, opt_level="O2")
    assert {x.dtype for x in (*stack.parameters(), *frozen.parameters())} == {torch.float16}


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler traces no rule for fp32")
def test_a_compiled_forward_may_update_it():
    model = MoCo()
    _, optimizer = initialize(model, sgd(model), opt_level="O2")
    run(torch.compile(model, backend="aot_eager"), optimizer)
    torch._dynamo.reset()
    assert_follows(model.key)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("together", [list, nn.ModuleList])
def test_a_scripted_teacher_follows(together):
    student, teacher, x = torch.jit.script(mlp()), torch.jit.script(mlp()), batch(0)[0]
    initialize(together([student, teacher]), sgd(student), opt_level="O2")
    start = values(teacher)
    with torch.no_grad():
        assert_identical(teacher(x), student(x))
        for weight in student.parameters():
            weight.mul_(1.5)
        UPDATES["add"](list(teacher.parameters()), list(student.parameters()))
        teacher(x)
    moved = (values(teacher) - start).norm() / (values(student) - start).norm()
    assert moved.item() == pytest.approx(1 - M, rel=0.01)
