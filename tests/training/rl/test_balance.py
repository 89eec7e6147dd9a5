import numpy as np
import pytest

from rl_dlm.training.rl.balance import LEAST_SAVING, plan_loans


def loads_after(positions):
    loads = list(map(sum, positions))
    for owner, turn, borrower in plan_loans(positions):
        loads[owner] -= positions[owner][turn]
        loads[borrower] += positions[owner][turn]
    return loads


@pytest.mark.parametrize("seed", range(5))
def test_no_rank_ends_more_than_a_turn_above_the_mean(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        positions = [rng.integers(1, 900, 8 * rng.integers(3)).tolist() for _ in range(rng.integers(1, 9))]
        loans, loads = plan_loans(positions), loads_after(positions)
        assert max(loads) <= max(map(sum, positions))
        assert (1 - LEAST_SAVING) * max(loads) <= np.mean(loads) + 900
        for owner, own in enumerate(positions):  # each lends its last turns, and each of those once
            lent = [loan.episode for loan in loans if loan.owner == owner]
            assert lent == list(range(len(own) - len(lent), len(own)))


def test_skipping_half_the_groups_halves_the_fullest_of_eight_ranks():
    positions = [[100] * 8 * groups for groups in (2, 0, 1, 1, 2, 0, 0, 2)]
    assert loads_after(positions) == [800] * 8


def test_ranks_that_are_nearly_even_send_nothing():
    assert plan_loans([[10] * 102, [10] * 98]) == plan_loans([[], []]) == plan_loans([[5, 7]]) == []
