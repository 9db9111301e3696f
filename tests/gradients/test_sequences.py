import pytest

from tests.gradients.sequences import check


@pytest.mark.parametrize(
    "seed",
    [
        10577,
        10755,
        10762,
        11502,
        11782,
        11813,
        20443,
        20758,
        20950,
        21214,
        21463,
        40131,
        41740,
        51785,
    ],
)
def test_a_rare_sequence_agrees_with_the_docs(seed, tmp_path):
    """Each has a shared weight, a write between two others, or an overflow after another."""
    assert check(seed, tmp_path) is None


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_sequences_of_actions_agree_with_the_docs(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 50):
        failure = check(seed, tmp_path)
        assert failure is None, failure
