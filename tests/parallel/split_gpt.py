"""A small GPT, written once in plain torch and once on apex.transformer, with the same weights."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import apex_adapt
from apex_adapt.compat._transformer import linear, mappings, microbatches, norms, vocabulary
from apex_adapt.compat._transformer import parallel_state as state
from tests.parallel.training import everyones

WORDS, WIDTH, HEAD, LENGTH = 12, 8, 4, 4


@contextlib.contextmanager
def grid(*sizes, micro_batch=1, global_batch=None, **options):
    state.initialize_model_parallel(*sizes, **options)
    if global_batch:
        replicas = state.get_data_parallel_world_size()
        microbatches._reconfigure_microbatch_calculator(
            0, None, global_batch, micro_batch, replicas
        )
    groups = [axis.group() for axis in state._AXES if axis.has_this_rank()]
    yield
    everyones(None)
    state.destroy_model_parallel()
    for group in groups:
        dist.destroy_process_group(group)


def own_part(whole, param):
    if not getattr(param, "tensor_model_parallel", False):
        return whole
    return whole.chunk(state.TENSOR.size(), param.partition_dim)[state.TENSOR.rank()]


def tokens(step, rows):
    generator = torch.Generator().manual_seed(step)
    text = torch.randint(WORDS, (rows, LENGTH + 1), generator=generator).to(apex_adapt.device())
    return text[:, :-1], text[:, 1:]


class Block(nn.Module):
    def __init__(self, norm, widen, narrow):
        super().__init__()
        self.norm1, self.norm2 = norm(WIDTH), norm(WIDTH)
        self.qkv, self.out = widen(WIDTH, 3 * WIDTH), narrow(WIDTH, WIDTH)
        self.up, self.down = widen(WIDTH, 2 * WIDTH), narrow(2 * WIDTH, WIDTH)

    def forward(self, x):
        """[sequence, batch, hidden]. Each head has its query, key and value side by side."""

        def through(layer, x):
            return layer(x) if isinstance(layer, nn.Linear) else layer(x)[0]

        heads = through(self.qkv, self.norm1(x)).unflatten(-1, (-1, 3 * HEAD)).permute(1, 2, 0, 3)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, -1), is_causal=True)
        x = x + through(self.out, mixed.permute(2, 0, 1, 3).flatten(2))
        return x + through(self.down, F.gelu(through(self.up, self.norm2(x))))


class Whole(nn.Module):
    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, WIDTH)
        blocks = {str(i): Block(nn.LayerNorm, nn.Linear, nn.Linear) for i in range(depth)}
        self.blocks = nn.ModuleDict(blocks)
        nn.init.normal_(self.words.weight, std=0.3)
        self.to(apex_adapt.device())

    def forward(self, ids, targets):
        x = self.words(ids.T)
        for block in self.blocks.values():
            x = block(x)
        return F.cross_entropy(F.linear(x, self.words.weight).flatten(0, 1), targets.T.flatten())


class Piece(nn.Module):
    """This rank's part of `whole`. The first and the last piece each have the tied embedding."""

    def __init__(self, whole, by_sequence, pre_process, post_process):
        super().__init__()
        self.is_first, self.is_last, self.by_sequence = pre_process, post_process, by_sequence
        chunks = state.get_virtual_pipeline_model_parallel_world_size() or 1
        chunk = state.get_virtual_pipeline_model_parallel_rank() or 0
        depth = len(whole.blocks) // (chunks * state.PIPELINE.size())
        first = depth * (chunk * state.PIPELINE.size() + state.PIPELINE.rank())
        options = dict(use_cpu_initialization=True, sequence_parallel_enabled=by_sequence)

        def norm(size):
            return norms.FusedLayerNorm(size, sequence_parallel_enabled=by_sequence)

        def widen(*sizes):
            return linear.ColumnParallelLinear(
                *sizes, True, False, no_async_tensor_model_parallel_allreduce=by_sequence, **options
            )

        def narrow(*sizes):
            return linear.RowParallelLinear(*sizes, input_is_parallel=True, **options)

        if pre_process or post_process:
            self.words = vocabulary.VocabParallelEmbedding(
                WORDS, WIDTH, use_cpu_initialization=True
            )
            self.words.weight.shared = not pre_process
        self.blocks = nn.ModuleDict(
            {str(first + i): Block(norm, widen, narrow) for i in range(depth)}
        )
        with torch.no_grad():
            for name, param in self.named_parameters():
                param.copy_(own_part(whole.get_parameter(name), param))

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, ids, targets):
        x = self.words(ids.T) if self.is_first else self.received
        if self.is_first and self.by_sequence:
            x = mappings.scatter_to_sequence_parallel_region(x)
        for block in self.blocks.values():
            x = block(x)
        if not self.is_last:
            return x
        logits = linear.linear_with_grad_accumulation_and_async_allreduce(
            x, self.words.weight, None, False, not self.by_sequence, self.by_sequence
        )
        return vocabulary.vocab_parallel_cross_entropy(logits.float(), targets.T)


def forward_step(batch, model):
    return model(*batch), lambda losses: (losses.mean(), losses.mean().item())


def sum_partial_gradients(chunks):
    """What apex leaves to the trainer."""
    for name, param in nn.ModuleList(chunks).named_parameters():
        if getattr(param, "sequence_parallel_enabled", False):
            dist.all_reduce(param.grad, group=state.get_tensor_model_parallel_group())
        if "words" in name and state.PIPELINE.size() > 1:
            dist.all_reduce(param.grad, group=state.get_embedding_group())
