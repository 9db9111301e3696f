"""A teacher that amp has made 16-bit stays so until it is written to, and then follows fp32."""

import copy
import io
import pickle
import sys
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from apex_adapt import amp, layers, optimizers
from tests.amp.test_followers import UPDATES, Encoder, M, sgd, values
from tests.training import assert_identical, backward, batch, initialize

STEPS = 60
HALF = {"opt_level": "O2", "half_dtype": torch.float16}


def of_weights(update):
    return lambda a, b: lambda: update(list(a.parameters()), list(b.parameters()))


def each(update):
    return of_weights(lambda a, b: [update(k, q) for k, q in zip(a, b)])


def through(take):
    """The tensors are taken once, before the first write."""

    def start(teacher, student):
        held = take(teacher)
        return lambda: [k.mul_(M).add_(q, alpha=1 - M) for k, q in zip(held, take(student))]

    return start


def held_foreach(teacher, student):
    keys, queries = (list(model.state_dict().values()) for model in (teacher, student))
    return lambda: torch._foreach_lerp_(keys, queries, 1 - M)


def by_entries(teacher, student):
    def update():
        for k, q in zip(teacher.state_dict().values(), student.state_dict().values()):
            k.lerp_(q, 1 - M)

    return update


def by_loading(teacher, student):
    def update():
        old, new = teacher.state_dict(), student.state_dict()
        teacher.load_state_dict({name: old[name] * M + new[name] * (1 - M) for name in old})

    return update


WAYS = {
    **{name: of_weights(update) for name, update in UPDATES.items()},
    "copy": each(lambda k, q: k.copy_(M * k + (1 - M) * q)),
    "operators": each(lambda k, q: k.__imul__(M).__iadd__((1 - M) * q)),
    "out": each(lambda k, q: torch.lerp(k, q.detach(), 1 - M, out=k)),
    "copy of data": each(lambda k, q: k.data.copy_(M * k.data + (1 - M) * q.data)),
    "difference": each(lambda k, q: k.data.add_(q - k, alpha=1 - M)),
    "foreach of data": of_weights(lambda a, b: UPDATES["foreach_lerp"]([k.data for k in a], b)),
    "item": each(lambda k, q: k.__setitem__(..., k + (q - k) * (1 - M))),
    "master": each(lambda k, q: k.detach().lerp_(amp.master_of(q).data, 1 - M)),
    "held data": through(lambda model: [x.data for x in model.parameters()]),
    "held views": through(lambda model: [x.data.view(-1) for x in model.parameters()]),
    "held slices": through(lambda model: [x[None][0] for x in model.parameters()]),
    "held entries": through(lambda model: list(model.state_dict().values())),
    "held foreach": held_foreach,
    "entries": by_entries,
    "loading": by_loading,
}


def pair(dtype=torch.float32, frozen=True):
    """Their values are exact in any dtype."""
    torch.manual_seed(0)
    student = Encoder().bfloat16().half().to(dtype)
    teacher = copy.deepcopy(student).requires_grad_(not frozen).eval()
    for weight in student.parameters():
        weight.data *= 2
    return teacher, student


def average(teacher, student, way="lerp", wrap=lambda update: update):
    with torch.no_grad():
        update = wrap(WAYS[way](teacher, student))
        for step in range(STEPS):
            update()
            if step % 20 == 0:
                teacher(batch(0)[0])


def assert_follows(teacher):
    plain, student = pair()
    start = values(plain)
    average(plain, student)
    actual = torch.cat([x.flatten() for x in teacher.state_dict().values()])
    assert (actual - values(plain)).norm() < 0.01 * (values(plain) - start).norm()
    x = batch(0)[0]
    torch.testing.assert_close(teacher(x).float(), plain(x), atol=0.03, rtol=0)


def prepared(dtype=torch.float32, frozen=True):
    teacher, student = pair(dtype, frozen)
    initialize(teacher, **HALF)
    return (teacher, *initialize(student, sgd(student), **HALF))


def is_16_bit(model):
    return {weight.dtype for weight in model.parameters()} == {torch.float16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("way", WAYS)
def test_a_teacher_with_its_own_call_follows(way, dtype):
    teacher, student, _optimizer = prepared(dtype)
    assert is_16_bit(teacher)
    average(teacher, student, way)
    assert_follows(teacher)


def student_first(teacher, student):
    optimizer = initialize(student, sgd(student), **HALF)[1]
    initialize(teacher, **HALF)
    return optimizer


def optimizer_later(teacher, student):
    initialize([teacher, student], **HALF)
    return initialize(student, sgd(student), **HALF)[1]


def without_amp(teacher, student):
    initialize(teacher, **HALF)
    optimizer = sgd(student)
    optimizer.step()
    return optimizer


def together(teacher, student):
    return initialize([teacher, student], sgd(student), **HALF)[1]


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("prepare", [student_first, optimizer_later, without_amp, together])
def test_it_follows_however_the_two_were_prepared(prepare, dtype, frozen):
    teacher, student = pair(dtype, frozen)
    _optimizer = prepare(teacher, student)
    average(teacher, student)
    assert_follows(teacher)
    amp.reset()
    assert {(type(x), x.dtype) for x in teacher.parameters()} == {(nn.Parameter, dtype)}


@pytest.mark.parametrize("way", ["lerp", "loading", "entries"])
def test_it_follows_a_student_with_narrow_state(way):
    teacher, student = pair()
    initialize(teacher, **HALF)
    optimizer = optimizers.FusedSGD(student.parameters(), lr=0.0, storage="16bit")
    initialize(student, optimizer, **HALF)
    average(teacher, student, way)
    assert_follows(teacher)


@pytest.mark.parametrize("combine_grad", [False, True])
@pytest.mark.parametrize("kind", ["stock", "fused", "narrow"])
def test_it_may_be_frozen_in_the_optimizer_in_16_bits(kind, combine_grad):
    both = nn.ModuleList(pair(torch.bfloat16))
    build = torch.optim.SGD if kind == "stock" else optimizers.FusedSGD
    optimizer = build(
        both.parameters(), lr=0.0, **({"storage": "16bit"} if kind == "narrow" else {})
    )
    initialize(both, optimizer, opt_level="O2", combine_grad=combine_grad)
    for is_averaged in (False, True):
        optimizer.zero_grad()
        backward((both[0](batch(0)[0]) - both[1](batch(0)[0])).sum(), optimizer)
        optimizer.step()
        if not is_averaged:
            assert {weight.dtype for weight in both[0].parameters()} == {torch.bfloat16}
            average(*both)
    amp.reset()
    plain, student = pair()
    average(plain, student)
    assert_identical(values(both[0]), values(plain.bfloat16()))


OPTIMIZERS = {
    "stock": lambda weights: torch.optim.AdamW(weights, lr=0.0),
    "fused": lambda weights: optimizers.FusedAdam(weights, lr=0.0),
    "narrow": lambda weights: optimizers.FusedAdam(weights, lr=0.0, storage="16bit"),
}


def take_step(model, optimizer, before_step=lambda: None):
    optimizer.zero_grad()
    with torch.enable_grad():
        backward(model(batch(0)[0]).square().mean(), optimizer)
    before_step()
    optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("way", ["assign", "add", "foreach_lerp", "held entries"])
@pytest.mark.parametrize("holds", ["the trained", "all", "all, combined", "the unfrozen"])
def test_it_follows_where_it_looks_like_the_lower_block_of_a_stack(holds, way, kind):
    teacher, student = pair(frozen=holds != "the unfrozen")
    nets = nn.ModuleList([teacher, student, Encoder()])
    optimizer = OPTIMIZERS[kind]((nets if "all" in holds else nets[1:]).parameters())
    initialize(nets, optimizer, combine_grad="combined" in holds, **HALF)
    for _ in range(3):
        take_step(student, optimizer)
    assert is_16_bit(teacher)

    average(teacher, student, way, lambda update: lambda: take_step(student, optimizer, update))
    assert_follows(teacher)
    optimizer.load_state_dict(optimizer.state_dict())
    amp.reset()
    assert_follows(teacher)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("way", ["assign", "lerp", "foreach"])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_it_may_be_trainable_in_the_optimizer_if_it_gets_no_gradient(is_frozen, way, kind):
    teacher, student = both = nn.ModuleList(pair(frozen=False))
    _, optimizer = initialize(both, OPTIMIZERS[kind](both.parameters()), **HALF)
    teacher.requires_grad_(not is_frozen)
    take_step(student, optimizer)
    average(teacher, student, way, lambda update: lambda: take_step(student, optimizer, update))
    assert_follows(teacher)
    optimizer.load_state_dict(optimizer.state_dict())
    amp.reset()
    assert_follows(teacher)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("has_closure", [True, False])
def test_a_weight_whose_first_gradient_comes_late_stays_16_bit(has_closure, kind):
    late, early = both = nn.ModuleList(pair(frozen=False))
    _, optimizer = initialize(both, OPTIMIZERS[kind](both.parameters()), **HALF)

    def closure():
        optimizer.zero_grad()
        backward(model(batch(0)[0]).square().mean(), optimizer)

    for model in (early, early, late, late, early):
        optimizer.step(closure) if has_closure else take_step(model, optimizer)
    assert is_16_bit(both)


@pytest.mark.parametrize("storage", ["fp32", "16bit", "8bit"])
def test_a_weight_that_was_averaged_while_idle_trains_on_with_its_state(storage):
    def trained(kind, **options):
        idle, busy = both = nn.ModuleList(pair(frozen=False))
        optimizer = kind(both.parameters(), lr=0.01, momentum=0.9, **options)
        initialize(both, optimizer, **HALF, enabled=bool(options))
        take_step(idle, optimizer)
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = kind(both.parameters(), lr=0.01, momentum=0.9, **options)
        initialize(both, optimizer, **HALF, enabled=bool(options))
        optimizer.load_state_dict(saved)
        take_step(busy, optimizer)
        for weight in idle.parameters():
            weight.data.mul_(0.999)
        before = copy.deepcopy(idle.state_dict())
        take_step(idle, optimizer)
        return torch.cat([(x - before[name]).flatten() for name, x in idle.state_dict().items()])

    expected, actual = trained(torch.optim.SGD), trained(optimizers.FusedSGD, storage=storage)
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("write", ["clamp", "decay"])
def test_a_weight_that_was_written_while_idle_shows_its_first_gradient(write, kind):
    """Only a scaling makes it fp32."""
    late, early = both = nn.ModuleList(pair(frozen=False))
    _, optimizer = initialize(both, OPTIMIZERS[kind](both.parameters()), **HALF)
    for _ in range(3):
        take_step(early, optimizer)
        for weight in late.parameters():
            weight.data.clamp_(-9, 9) if write == "clamp" else weight.data.mul_(1.0)
    assert is_16_bit(late) == (write == "clamp")
    take_step(late, optimizer)
    plain = pair(frozen=False)[0]
    plain(batch(0)[0]).square().mean().backward()
    for ours, theirs in zip(late.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=0.01, rtol=0.02)


def test_a_teacher_in_a_narrow_optimizer_resumes_with_its_low_bits():
    def prepare():
        both = nn.ModuleList(pair(frozen=False))
        return initialize(both, OPTIMIZERS["narrow"](both.parameters()), **HALF)

    both, optimizer = prepare()
    take_step(both[1], optimizer)
    average(*both)
    states = copy.deepcopy([both.state_dict(), optimizer.state_dict()])
    resumed, optimizer = prepare()
    resumed.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    actual = [optimizer.fp32_weight(weight).flatten() for weight in resumed[0].parameters()]
    torch.testing.assert_close(torch.cat(actual), values(both[0]), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_on_a_frozen_weights_gradient_is_no_average(kind):
    both = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    _, optimizer = initialize(both, OPTIMIZERS[kind](both.parameters()), **HALF)
    take_step(both, optimizer, lambda: both[0].requires_grad_(False))
    optimizer.step()
    assert is_16_bit(both)


@torch.no_grad()
def test_an_average_of_checkpoints_follows_without_a_step_or_a_call():
    teacher, student, _optimizer = prepared()
    checkpoint = copy.deepcopy(student.state_dict())
    for _ in range(STEPS):
        student.load_state_dict(checkpoint)
        UPDATES["foreach_lerp"](list(teacher.parameters()), list(student.parameters()))
    assert_follows(teacher)


def partly_frozen(dtype=torch.float32, kind="stock", **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))).to(dtype)
    model[:2].requires_grad_(False)
    return initialize(model, OPTIMIZERS[kind](model.parameters()), **{**HALF, **options})


def load_distributed(model, folder):
    state = model.state_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({name: torch.ones_like(x) for name, x in state.items()}, checkpoint_id=folder)
        dcp.load(state, checkpoint_id=folder)


def load_in_pieces(model, _):
    for row in model.state_dict()["0.weight"]:
        row.copy_(torch.ones(6))


def load_again_and_again(model, folder):
    for _ in range(3):
        load_in_pieces(model, folder)
        model.load_state_dict(model.state_dict())


def merge(model, _):
    model[0].weight.data += 1 - model[0].weight.double()


def replace(model, _):
    weight = model[0].weight
    weight.data = torch.ones_like(weight)
    for dtype in [torch.float16, torch.float32, torch.bfloat16, torch.float16] * 2:
        weight.data = weight.data.to(weight.device, dtype, copy=True)


def initialize_anew(model, _):
    nn.init.ones_(model[0].weight)


def wrap_in_ddp(model, folder):
    store = torch.distributed.FileStore(str(folder / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(batch(0)[0])
    finally:
        torch.distributed.destroy_process_group()
    initialize_anew(model, folder)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "write",
    [
        *(load_distributed, load_in_pieces, load_again_and_again),
        *(merge, replace, initialize_anew, wrap_in_ddp),
    ],
)
def test_a_single_write_leaves_a_frozen_block_16_bit(write, dtype, kind, tmp_path):
    model, optimizer = partly_frozen(dtype, kind)
    write(model, tmp_path)
    for is_frozen in (True, True, False, False):
        model[0].requires_grad_(not is_frozen)
        take_step(model, optimizer)
        assert is_16_bit(model)
    assert model[0].weight.tolist() == [[1] * 6] * 6


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_block_that_is_frozen_between_its_steps_stays_16_bit(kind, opt_level):
    model, optimizer = partly_frozen(kind=kind, opt_level=opt_level, half_dtype=torch.bfloat16)
    for _ in range(3):
        take_step(model.requires_grad_(True), optimizer)
        model.requires_grad_(False)(batch(0)[0])
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_frozen_block_costs_no_python_call():
    def calls_in(model):
        x, calls = batch(0)[0].half(), []
        model(x)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            model(x)
        finally:
            sys.setprofile(None)
        return len(calls)

    model, _optimizer = partly_frozen()
    frozen = calls_in(model)
    amp.reset()
    model, _optimizer = initialize(model.requires_grad_(True), sgd(model), **HALF)
    assert frozen <= calls_in(model)


class ReadsData(nn.Linear):
    def forward(self, x):
        return x @ self.weight.data.T + self.bias.detach() + self.weight[0]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler traces no such subclass")
def test_a_partly_frozen_stack_compiles_whole():
    model = nn.Sequential(ReadsData(6, 6), ReadsData(6, 6), ReadsData(6, 6))
    model[:2].requires_grad_(False)
    _, optimizer = initialize(model, sgd(model[2]), **HALF)
    _state, compiled = model.state_dict(), torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        take_step(compiled, optimizer)
    assert_identical(compiled(batch(0)[0]), model(batch(0)[0]))
    torch._dynamo.reset()
    assert is_16_bit(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_nobody_writes_stays_16_bit(dtype):
    teacher, student, _optimizer = prepared(dtype)
    x, file = batch(0)[0], io.BytesIO()
    expected = teacher(x)
    torch.save(teacher.state_dict(), file)
    teacher(x)
    teacher.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    teacher.to(x.device).half().requires_grad_(False)
    sum((k.data - q).norm() for k, q in zip(teacher.parameters(), student.parameters()))
    for twin in (teacher, copy.deepcopy(teacher), pickle.loads(pickle.dumps(teacher))):
        assert_identical(twin(x), expected)
    assert is_16_bit(teacher)
    assert type(type(teacher.token)(x)) is nn.Parameter

    teacher.head.bias.data.mul_(1.0)
    wide = [name for name, x in teacher.named_parameters() if x.dtype is torch.float32]
    assert wide == ["head.bias"]
    assert_identical(teacher(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_it_follows_through_another_call(dtype):
    teacher, student, _optimizer = prepared(dtype)
    teacher.token.data.mul_(1.0)
    average(initialize(teacher, **HALF), student)
    assert_follows(initialize(teacher, **HALF))


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
def test_it_trains_in_16_bits_once_an_optimizer_has_it(opt_level):
    teacher, student = pair(frozen=False)
    initialize(teacher, opt_level=opt_level)
    _, optimizer = initialize(student, sgd(student), opt_level=opt_level)
    optimizer.add_param_group({"params": teacher.parameters(), "lr": 0.1})
    start = values(teacher)
    backward(teacher(batch(0)[0]).square().mean(), optimizer)
    optimizer.step()
    assert is_16_bit(teacher)
    assert (values(teacher) != start).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("keep", [lambda x: x.data, lambda x: x.detach().view(-1)[:]])
def test_memory_that_is_kept_outlasts_an_assignment_to_data(keep, dtype):
    teacher, _student, _optimizer = prepared(dtype)
    weight = teacher.head.bias
    expected, kept = weight.float(), keep(weight)
    weight.data = torch.zeros_like(weight)
    weight.data = kept.clone()
    assert_identical(weight.float(), expected)


def test_a_fused_layer_computes_the_same_in_a_teacher():
    teacher, student = (layers.FusedLayerNorm(6) for _ in range(2))
    initialize(teacher, **HALF)
    _, _optimizer = initialize(student, sgd(student), **HALF)
    assert_identical(teacher(batch(0)[0]), student(batch(0)[0]))
    assert is_16_bit(teacher)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler traces no such subclass")
@torch.no_grad()
def test_it_compiles_whole_before_and_after_a_write():
    teacher, student = (nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in range(2))
    optimizer, x = student_first(teacher, student), batch(0)[0]
    compiled = torch.compile(teacher, backend="aot_eager", fullgraph=True)
    for is_written in (False, True):
        assert_identical(compiled(x), teacher(x))
        teacher.load_state_dict(teacher.state_dict())
        teacher(x), optimizer.step()
        assert is_16_bit(teacher) is not is_written
        UPDATES["lerp"](list(teacher.parameters()), list(student.parameters()))
    torch._dynamo.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", [*UPDATES, "copy of data", "held foreach"])
def test_a_compiled_update_follows(way, backend):
    teacher, student, optimizer = prepared(torch.float16)

    def after_a_step(update):
        compiled = torch.compile(update, backend=backend)
        return lambda: (optimizer.step(), compiled())

    average(teacher, student, way, after_a_step)
    torch._dynamo.reset()
    assert_follows(teacher)
