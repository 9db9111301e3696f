from itertools import combinations, product

import pytest
import torch
from torch.nn import functional as F

from apex_adapt.sparsity import create_mask
from tests.layers.oracle import each_dtype

SHAPES = [(7,), (8, 12), (5, 6), (4, 8, 3), (5, 7, 2, 3), (4, 4, 2, 1, 2)]


def blocks(tensor, height):
    """Lists of rows of magnitudes, by plain slicing."""
    tensor = tensor[None] if tensor.dim() == 1 else tensor
    for matrix in tensor.abs().double().reshape(*tensor.shape[:2], -1).unbind(2):
        for top, left in product(range(0, len(matrix), height), range(0, matrix.shape[1], 4)):
            yield matrix[top : top + height, left : left + 4]


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_two_largest_of_four_input_channels_are_kept(shape, dtype):
    weight = (torch.randn(shape) * 2).round().to(dtype)  # with ties and zeros
    mask = create_mask(weight)
    assert (mask.shape, mask.dtype) == (weight.shape, dtype)
    for values, kept in zip(blocks(weight, 1), blocks(mask, 1)):
        assert sorted(values[kept == 1].tolist()) == sorted(values[0].tolist())[-2:]


def greedy_by_hand(values):
    kept = torch.zeros_like(values)
    cells = product(*map(range, values.shape))
    for row, column in sorted(cells, key=lambda cell: -values[cell]):
        kept[row, column] = kept[row].sum() < 2 and kept[:, column].sum() < 2
    return kept


EIGHT_OF_SIXTEEN = F.one_hot(torch.tensor(list(combinations(range(16), 8)))).sum(1).view(-1, 4, 4)
LEGAL = EIGHT_OF_SIXTEEN[
    (EIGHT_OF_SIXTEEN.sum(1) == 2).all(1) & (EIGHT_OF_SIXTEEN.sum(2) == 2).all(1)
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_2d_patterns_are_the_greedy_and_the_best_choice(shape):
    weight = torch.randn(shape)
    with torch.autocast("cpu"):
        masks = [create_mask(weight, f"m4n2_2d_{kind}") for kind in ("greedy", "best")]
    for values, greedy, best in zip(*(blocks(x, 4) for x in (weight, *masks))):
        assert greedy.equal(greedy_by_hand(values))
        assert max(best.sum(0).max(), best.sum(1).max()) <= 2
        most = (LEGAL[:, : len(values), : values.shape[1]] * values).sum((1, 2)).max()
        assert (best * values).sum().item() == pytest.approx(most.item())


def test_create_mask_refuses_what_it_would_have_to_ignore():
    with pytest.raises(ValueError, match="use one of m4n2_1d"):
        create_mask(torch.ones(4), "m8n4")
    with pytest.raises(ValueError, match=r"density is 0\.25"):
        create_mask(torch.ones(4), density=0.25)
    assert create_mask(torch.ones(0, 4)).shape == (0, 4)
