"""apex.transformer's schedules, against the whole model in one process."""

import contextlib
import functools
import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import apex_adapt
from apex_adapt import amp, optimizers, parallel
from apex_adapt.compat._autograd import ModelType
from apex_adapt.compat._transformer import models, schedules
from apex_adapt.compat._transformer import parallel_state as state
from apex_adapt.compat._transformer.grad_scaler import GradScaler
from tests.parallel import split_gpt
from tests.parallel.split_gpt import LENGTH, WIDTH, WORDS, Piece, Whole, grid, own_part, tokens
from tests.parallel.training import needs_peers
from tests.training import initialize

pytestmark = needs_peers

ROWS, SGD = 8, dict(lr=0.3, momentum=0.5)
LAYOUTS = {  # shards, stages, chunks
    "2x2": (2, 2, None),
    "interleaved": (1, 4, 2),
    "replicated stages": (1, 2, None),
    "replicated shards": (2, 1, None),
}


@pytest.fixture
def size():
    return 4


class Run:
    """The split model beside the whole one."""

    def __init__(self, by_sequence=False, wraps=True):
        chunks, stages = (
            state.get_virtual_pipeline_model_parallel_world_size(),
            state.PIPELINE.size(),
        )
        self.whole = Whole(stages * (chunks or 1))
        self.oracle = torch.optim.SGD(self.whole.parameters(), **SGD)
        provider = functools.partial(Piece, self.whole, by_sequence)
        self.chunks = models.build_model(provider, wraps and state.DATA.size() > 1, chunks)
        self.params = list(nn.ModuleList(self.chunks).parameters())
        self.schedule = functools.partial(
            schedules.get_forward_backward_func(chunks, stages),
            split_gpt.forward_step,
            model=self.chunks,
            forward_only=False,
            tensor_shape=(LENGTH, 1, WIDTH),
            sequence_parallel_enabled=by_sequence,
        )

    def backward(self, step, **options):
        """Returns the mean loss on the last stage."""
        batch = [x.chunk(state.DATA.size())[state.DATA.rank()] for x in tokens(step, ROWS)]
        reports = self.schedule(batch, **options)
        split_gpt.sum_partial_gradients(self.chunks)
        assert len(reports) == len(batch[0]) * state.is_pipeline_last_stage(True)
        total = torch.tensor(sum(reports) / ROWS, device=apex_adapt.device())
        dist.all_reduce(total, group=state.DATA.group())
        return total.item() if reports else None

    def follow(self, step, loss, tolerance, max_norm=math.inf):
        """Steps the whole model, and returns its norm."""
        self.oracle.zero_grad()
        with torch.autocast(apex_adapt.device().type, enabled=False):
            expected = self.whole(*tokens(step, ROWS))
            expected.backward()
        assert loss is None or loss == pytest.approx(expected.item(), rel=tolerance)
        norm = nn.utils.clip_grad_norm_(self.whole.parameters(), max_norm)
        self.oracle.step()
        return norm.item()

    def assert_same_weights(self, tolerance):
        for chunk in models.unwrap_model(self.chunks):
            for name, param in chunk.named_parameters():
                expected = own_part(self.whole.get_parameter(name), param)
                assert_close(param.detach().float(), expected, rtol=0, atol=tolerance)

    @contextlib.contextmanager
    def overflow_on_rank_1(self):
        """In one shard's own gradient, which no other rank sees."""
        bias = next(x for x in self.params if x.dim() == 1 and len(x) > WIDTH)
        with bias.register_hook(lambda grad: grad * (math.inf if dist.get_rank() == 1 else 1)):
            yield


@pytest.mark.parametrize(
    ("layout", "by_sequence"), [*((name, False) for name in LAYOUTS), ("2x2", True)]
)
def test_a_split_gpt_trains_to_the_losses_of_one_process(rank, layout, by_sequence):
    with grid(*LAYOUTS[layout], global_batch=ROWS):
        run = Run(by_sequence)
        optimizer = optimizers.FusedSGD(run.params, **SGD)
        for step in range(3):
            optimizer.zero_grad()
            run.follow(step, run.backward(step), 1e-5)
            optimizer.step()
        run.assert_same_weights(1e-5)


@pytest.mark.parametrize("kind", [optimizers.FusedSGD, torch.optim.SGD])
@pytest.mark.parametrize("layout", ["2x2", "interleaved"])
def test_in_fp16_an_overflow_on_one_rank_skips_all(rank, layout, kind):
    with grid(*LAYOUTS[layout], global_batch=ROWS):
        run, scaler = Run(), GradScaler(init_scale=1024)
        optimizer = kind(run.params, **SGD)
        for step in range(3):
            optimizer.zero_grad()
            with run.overflow_on_rank_1() if step == 1 else contextlib.nullcontext():
                loss = run.backward(step, dtype=torch.float16, grad_scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                run.follow(step, loss, 3e-3)
        assert scaler.get_scale() == 512
        run.assert_same_weights(3e-3)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("layout", list(LAYOUTS))
def test_under_amp_the_ranks_skip_and_clip_as_one(rank, layout, level):
    with grid(*LAYOUTS[layout], global_batch=ROWS):
        run = Run(by_sequence=layout == "2x2")
        optimizer = optimizers.FusedSGD(run.params, **SGD)
        initialize(run.chunks, optimizer, opt_level=level)
        for step in range(3):
            optimizer.zero_grad()
            with run.overflow_on_rank_1() if step == 1 else contextlib.nullcontext():
                loss = run.backward(step, dtype=torch.float16 if level == "O2" else None)
            norm = optimizer.clip_optimizer_grad_norm_fused(0.2).item()
            optimizer.step()
            assert amp.last_step_skipped(optimizer) == (step == 1)
            if step != 1:
                assert 0.2 < norm == pytest.approx(run.follow(step, loss, 3e-3, 0.2), rel=5e-3)
        assert amp.get_loss_scale() == 64
        run.assert_same_weights(2e-3)


@pytest.mark.parametrize("how", ["apex's clip", "LAMB", "sharded"])
def test_every_norm_is_the_whole_models(rank, how):
    with grid(2, 1 if how == "sharded" else 2, global_batch=ROWS):
        run, lamb = Run(wraps=False), dict(lr=0.05, eps=1e-3, max_grad_norm=0.2)
        if how == "LAMB":  # Unsplit, it is itself checked against independent oracles.
            optimizer = optimizers.FusedLAMB(run.params, **lamb)
        elif how == "sharded":
            kind = parallel.sharded(optimizers.FusedSGD)
            optimizer = kind(run.params, **SGD, process_group=state.DATA.group())
        else:
            optimizer = torch.optim.SGD(run.params, **SGD)
        loss = run.backward(0)
        if how == "apex's clip":
            optimizers.clip_grad_norm_(run.params, 0.2)
        elif how == "sharded":
            optimizer.clip_grad_norm(0.2)
        optimizer.step()
    if how == "LAMB":
        run.oracle = optimizers.FusedLAMB(run.whole.parameters(), **lamb)
    run.follow(0, loss, 1e-5, math.inf if how == "LAMB" else 0.2)
    state.set_tensor_model_parallel_world_size(2)
    state.set_tensor_model_parallel_rank(rank % 2)
    run.assert_same_weights(1e-5)
    state.destroy_model_parallel()


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("under_amp", [False, True])
def test_a_sharded_optimizer_skips_with_the_other_shards(rank, under_amp):
    with grid(2, global_batch=ROWS):
        run, scaler = Run(wraps=False), GradScaler(init_scale=128, enabled=not under_amp)
        kind = parallel.sharded(optimizers.FusedSGD)
        optimizer = kind(run.params, **SGD, process_group=state.DATA.group())
        if under_amp:
            initialize(run.chunks, optimizer, opt_level="O2")
        options = dict(dtype=torch.float16, custom_sync_context_handler=optimizer.no_sync)
        for step in range(3):
            with run.overflow_on_rank_1() if step == 1 else contextlib.nullcontext():
                loss = run.backward(step, grad_scaler=scaler, **options)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step != 1:
                run.follow(step, loss, 3e-3)
        assert (amp.get_loss_scale() if under_amp else scaler.get_scale()) == 64
        run.assert_same_weights(3e-3)


def test_apexs_wrapper_averages_the_micro_batches_too(rank):
    with grid(global_batch=ROWS):
        run = Run()
        own = models.unwrap_model(run.chunks.pop())
        run.chunks.append(parallel.DistributedDataParallel(own))
        run.follow(0, run.backward(0), 1e-5)
        optimizers.FusedSGD(run.params, **SGD).step()
        run.assert_same_weights(1e-5)


def test_evaluating_records_no_graph_and_the_whole_models_norm_counts_each_weight_once(rank):
    with grid(2, 2, global_batch=ROWS):
        run, graphs = Run(), set()
        run.chunks[0].register_forward_hook(lambda _, x, y: graphs.add(y.grad_fn))
        reports = run.schedule(tokens(0, ROWS), forward_only=True)
        assert graphs == {None}
        if state.is_pipeline_last_stage():
            assert sum(reports) / ROWS == pytest.approx(run.whole(*tokens(0, ROWS)).item())
        expected = nn.utils.parameters_to_vector(run.whole.parameters()).norm().item()
        assert models.calc_params_l2_norm(run.chunks) == pytest.approx(expected)


@pytest.mark.parametrize("layout", ["2x2", "replicated stages"])
def test_a_bad_batch_on_one_rank_is_an_error_on_all(rank, layout):
    with grid(*LAYOUTS[layout], global_batch=ROWS):
        run, (ids, targets) = Run(by_sequence=True), tokens(0, ROWS)
        with pytest.raises(IndexError, match=f"is {WORDS}, on this rank or another"):
            run.schedule([ids, targets.clamp(min=WORDS * (rank == 3))])
        with pytest.raises(AssertionError, match=r"has no micro-batch|too short"):
            run.schedule([ids[: 3 if rank == 2 else None], targets])
        if layout == "2x2":
            with pytest.raises(AssertionError, match="length, 3, is not divisible"):
                run.schedule([ids, targets], tensor_shape=(3, 1, WIDTH))
        nn.ModuleList(run.chunks).zero_grad()
        run.follow(0, run.backward(0), 1e-5)


@pytest.mark.parametrize("chunks", [None, 2])
def test_a_trainers_callbacks_come_round_each_chunks_work(rank, chunks):
    with grid(1, 4, chunks, global_batch=ROWS):
        run, events, holding, flags = Run(), [], [], []

        @contextlib.contextmanager
        def hold():
            holding.append(True)
            yield
            holding.pop()

        def step(batch, model, checkpoints):
            flags.append(checkpoints)
            return split_gpt.forward_step(batch, model)

        marks = [next(chunk.blocks.parameters()) for chunk in run.chunks]
        for chunk, mark in enumerate(marks):
            mark.register_hook(lambda _, c=chunk: events.append(("held" if holding else "free", c)))

        def note(name, params=marks):
            ids = set(map(id, params))
            events.append((name, next(c for c, mark in enumerate(marks) if id(mark) in ids)))

        run.schedule.func(
            step,
            tokens(0, ROWS),
            **run.schedule.keywords,
            custom_sync_context_handler=hold,
            custom_grad_sync_func=functools.partial(note, "send"),
            custom_param_sync_func=functools.partial(note, "fetch"),
            num_micro_batches_with_partial_activation_checkpoints=1,
        )
        for chunk in range(chunks or 1):
            ending = ["held", "send"] if chunks or rank else ["free"]
            expected = ["fetch"] * bool(chunks) + ["held"] * (ROWS - 1) + ending
            assert [name for name, c in events if c == chunk] == expected
        if not chunks:  # Of each run of micro-batches in flight, one is checkpointed in part.
            assert Counter(flags)[False] == math.ceil(ROWS / (4 - rank))


class Translator(nn.Module):
    """Layers 0 and 1 encode, and each later one decodes with a look at the encoder's output."""

    def __init__(self, layer, **roles):
        super().__init__()
        self.layer, self.roles = layer, roles

    def set_input_tensor(self, tensors):
        self.received = tensors

    def forward(self, source, target):
        if self.roles["add_encoder"]:
            return self.layer(source if self.roles["pre_process"] else self.received[0])
        x = target if self.roles["pre_process"] else self.received[0]
        return self.layer(x * self.received[-1].mean(0))


def test_a_decoders_stages_pass_the_encoders_output_on(rank):
    with grid(1, 4, None, 2, global_batch=2):
        layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)).to(apex_adapt.device())
        source, target = (torch.randn(2, n, 1, 3).to(apex_adapt.device()) for n in (5, 2))
        memory = layers[1](layers[0](source)).mean(1, keepdim=True)
        loss = layers[3](layers[2](target * memory) * memory).square().mean()
        (expected,) = torch.autograd.grad(loss, layers[rank].weight)
        schedules.forward_backward_pipelining_without_interleaving(
            lambda x, model: (model(x[0][0], x[1][0]), lambda y: (y.square().mean(), None)),
            [source, target],
            models.build_model(
                Translator, False, None, ModelType.encoder_and_decoder, layers[rank]
            ),
            forward_only=False,
            tensor_shape=(5, 1, 3),
            decoder_sequence_length=2,
        )
        assert_close(layers[rank].weight.grad, expected)
