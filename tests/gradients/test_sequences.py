import pytest

from tests.gradients.sequences import check


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_sequences_of_actions_agree_with_fp32_torch(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 50):
        failure = check(seed, tmp_path)
        assert failure is None, failure


def test_an_overflow_counts_for_both_optimizers_of_a_weight_once_one_has_wiped_it(tmp_path):
    assert check(80024, tmp_path) is None
