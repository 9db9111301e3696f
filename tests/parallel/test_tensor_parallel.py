"""apex.transformer's groups and tensor-parallel layers, against whole layers of plain torch."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch.testing import assert_close

import apex_adapt
from apex_adapt.compat._transformer import batches, linear, mappings, rng, vocabulary
from apex_adapt.compat._transformer import parallel_state as state
from tests.parallel.split_gpt import grid, own_part
from tests.parallel.training import everyones, needs_peers

pytestmark = needs_peers
on_4 = pytest.mark.parametrize("size", [4])


def randn(*shape):
    return torch.randn(shape).to(apex_adapt.device())


@on_4
@pytest.mark.parametrize(("shards", "stages"), [(2, 2), (2, 1), (1, 2)])
def test_the_groups_are_those_of_a_device_mesh(rank, shards, stages):
    mesh = init_device_mesh(apex_adapt.device().type, (stages, 4 // (shards * stages), shards))
    with grid(shards, stages, use_fp8_=True):
        for dim, axis in enumerate([state.PIPELINE, state.DATA, state.TENSOR]):
            expected = dist.get_process_group_ranks(mesh.get_group(dim))
            assert dist.get_process_group_ranks(axis.group()) == expected
            assert (axis.rank(), axis.size()) == (mesh.get_local_rank(dim), mesh.size(dim))
        p, d, t = mesh.get_coordinate()
        for group, part in [
            (state.get_model_parallel_group(), mesh.mesh[:, d]),
            (state.get_amax_reduction_group(), mesh.mesh[p]),
        ]:
            assert dist.get_process_group_ranks(group) == part.flatten().tolist()
        assert state.get_data_parallel_src_rank() == mesh.mesh[p, 0, t]
        assert state.get_pipeline_model_parallel_next_rank() == mesh.mesh[(p + 1) % stages, d, t]
        assert state.get_rank_info() == (d, t, p, None)
        with pytest.raises(AssertionError, match="exist already"):
            state.initialize_model_parallel()


@on_4
def test_a_split_decides_the_embedding_groups_and_ends_with_them(rank):
    with pytest.raises(RuntimeError, match="must be a multiple"):
        state.initialize_model_parallel(3)
    with grid(1, 4, None, 2):
        assert state.is_rank_in_embedding_group() == (rank != 1)
        assert state.is_rank_in_position_embedding_group() == (rank in (0, 2))
        assert state.is_rank_in_encoder_relative_position_embedding_group() == (rank < 2)
        assert state.is_rank_in_decoder_relative_position_embedding_group() == (rank >= 2)
        assert state.is_pipeline_stage_at_split() == (rank == 1)
    assert state.get_pipeline_model_parallel_split_rank() is None
    assert state.is_unitialized()


def column_and_row(by_sequence, overlaps, joins, **options):
    options.update(keep_master_weight_for_test=True, use_cpu_initialization=True)
    options.update(sequence_parallel_enabled=by_sequence)
    column = linear.ColumnParallelLinear(
        6, 8, gather_output=joins, no_async_tensor_model_parallel_allreduce=not overlaps, **options
    )
    row = linear.RowParallelLinear(8, 5, input_is_parallel=not joins, **options)
    ours = nn.ModuleList([column, row]).to(apex_adapt.device())
    whole = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5)).to(apex_adapt.device())
    with torch.no_grad():
        for layer, plain in zip(ours, whole[::2]):
            plain.weight.copy_(layer.master_weight)
            layer.bias.copy_(own_part(plain.bias, layer.bias))
    return ours, whole


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize(
    ("by_sequence", "overlaps", "joins"),
    [(False, False, True), (False, True, False), (True, False, False)],
)
def test_the_linear_layers_match_whole_ones(rank, by_sequence, overlaps, joins, fuses):
    with grid(2):
        ours, whole = column_and_row(
            by_sequence, overlaps, joins, gradient_accumulation_fusion=fuses
        )
        for layer in ours:
            layer.weight.main_grad = torch.ones_like(layer.weight)
        x, dy = randn(4, 3, 6).requires_grad_(), randn(4, 3, 5)
        rows = slice(2 * rank, 2 * rank + 2) if by_sequence else slice(None)
        own = x.detach()[rows].requires_grad_()
        y, no_bias = ours[1](ours[0](own)[0].tanh_())
        y.backward(dy[rows])
        whole(x).backward(dy)
        assert no_bias is None
        assert_close((y, own.grad), (whole(x)[rows], x.grad[rows]))
        if ours[1].bias.sequence_parallel_enabled:
            dist.all_reduce(ours[1].bias.grad)
        for param, plain in zip(ours.parameters(), whole.parameters()):
            fused = fuses and param.dim() == 2
            assert (param.grad is None) == fused
            assert_close(param.main_grad - 1 if fused else param.grad, own_part(plain.grad, param))


def test_a_frozen_column_under_autocast_still_trains_its_bias(rank):
    with grid(2):
        (column, _), whole = column_and_row(False, True, True)
        column.weight.requires_grad_(False)
        x = randn(3, 6)
        with torch.autocast(x.device.type, torch.float16):
            y, expected = column(x)[0], whole[0](x)
        assert_close(y, expected)
        y.sum().backward()
        assert (column.bias.grad.tolist(), column.weight.grad) == ([3] * 4, None)
        column.skip_bias_add = True
        assert_close(column(x), (F.linear(x, whole[0].weight), column.bias))


def test_shards_are_strided_on_the_host_and_differ_on_the_device(rank):
    def count(weight):
        weight.copy_(torch.arange(12)[:, None])

    with grid(2):
        options = dict(init_method=count, params_dtype=torch.float16, use_cpu_initialization=True)
        weight = linear.ColumnParallelLinear(1, 12, stride=3, **options).weight
        assert weight.flatten().tolist() == [2 * rank + i for i in (0, 1, 4, 5, 8, 9)]
        assert (weight.dtype, weight.partition_dim, weight.partition_stride) == (torch.half, 0, 3)
        rng.model_parallel_cuda_manual_seed(1)
        first, second = everyones(linear.RowParallelLinear(4, 2).weight.tolist())
        assert first != second
        first, second = everyones(torch.rand(2, device=apex_adapt.device()).tolist())
        assert first == second


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_the_vocabulary_layers_match_whole_ones(rank, smoothing):
    with grid(2):
        table = randn(6, 4).requires_grad_()
        embedding = vocabulary.VocabParallelEmbedding(6, 4, use_cpu_initialization=True)
        embedding.to(table.device).load_state_dict({"weight": table.chunk(2)[rank]})
        ids, dy = torch.tensor([[0, 5, 2], [3, 3, 1]], device=table.device), randn(2, 3, 4)
        embedding(ids).backward(dy)
        F.embedding(ids, table).backward(dy)
        assert_close(
            (embedding(ids), embedding.weight.grad), (table[ids], table.grad.chunk(2)[rank])
        )

        logits = 3 * randn(2, 3, 6) + 1000
        logits[0, 0, 1] -= 200  # Its probability underflows.
        if not smoothing:
            logits[1, 2, 3:] = -math.inf  # One rank has nothing but padding.
        own = logits.chunk(2, -1)[rank].requires_grad_()
        loss = vocabulary.vocab_parallel_cross_entropy(own, ids, smoothing)
        loss.backward(dy[..., 0])
        wide = logits.cpu().double().requires_grad_()
        options = dict(reduction="none", label_smoothing=smoothing * 6 / 5)
        expected = F.cross_entropy(wide.transpose(1, 2), ids.cpu(), **options)
        expected.backward(dy[..., 0].cpu().double())
        assert_close(loss.cpu(), expected.float())
        assert_close(own.grad.cpu(), wide.grad.chunk(2, -1)[rank].float())


def test_bad_sizes_and_ids_are_errors_on_every_rank(rank):
    with grid(2):
        for build in (linear.RowParallelLinear, vocabulary.VocabParallelEmbedding):
            with pytest.raises(AssertionError, match="5, is not divisible by"):
                build(5, 4, use_cpu_initialization=True)
        with pytest.raises(AssertionError, match="3, is not divisible by"):
            mappings.reduce_scatter_to_sequence_parallel_region(randn(3, 2))
        embedding = vocabulary.VocabParallelEmbedding(6, 4, use_cpu_initialization=True)
        for stray in (6, -100):
            ids = torch.tensor([1, stray if rank else 1], device=apex_adapt.device())
            with pytest.raises(IndexError, match=f"is {stray}, on this rank or another"):
                vocabulary.vocab_parallel_cross_entropy(randn(2, 3), ids)
            with pytest.raises(IndexError, match=f"is {stray}, on this rank or another"):
                embedding.to(ids.device)(ids)
        data = None if rank else {"a": torch.ones(2)}
        with pytest.raises(AssertionError, match=r"'a' is torch\.float32, not torch\.int64"):
            batches.broadcast_data(["a"], data, torch.int64)
        with pytest.raises(AssertionError, match="has no 'b'"):
            batches.broadcast_data(["b"], data, torch.int64)


def test_data_and_slices_travel_and_leave_their_sources_alone(rank):
    with grid(2):
        data = {"a": torch.arange(6).view(2, 3).T, "none": torch.arange(0), "one": torch.tensor(7)}
        got = batches.broadcast_data(list(data), None if rank else data, torch.int64)
        assert_close(got, data, check_device=False)
        x = randn(2, 4)
        before = x.clone()
        assert_close(mappings.reduce_from_tensor_model_parallel_region(x), 2 * before)
        part = mappings.split_tensor_into_1d_equal_chunks(x)
        assert_close(
            (part, mappings.gather_split_1d_tensor(part)), (before[rank], before.flatten())
        )


@pytest.mark.parametrize("flag", [(), (False,)])
def test_a_checkpoint_replays_both_streams_and_autocast(rank, flag):
    def noisy(x, rate):
        with rng.get_cuda_rng_tracker().fork():
            x = F.dropout(x, rate)
        return F.dropout(x @ x, rate).float().square().sum()

    with grid(2):
        x, results = randn(8, 8).requires_grad_(), []
        for run in (noisy, lambda *args: rng.checkpoint(noisy, *flag, *args)):
            rng.model_parallel_cuda_manual_seed(3)
            with torch.autocast(x.device.type, torch.float16):
                loss = run(x, 0.5) + run(x, 0.5)
            results.append([*torch.autograd.grad(loss, x), noisy(x, 0.5)])
        assert_close(*results)
