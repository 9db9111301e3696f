"""Which card `init_process_group` gives a rank, on a machine of four cards."""

from types import SimpleNamespace

import pytest
import torch

from apex_adapt.parallel import _group


@pytest.mark.parametrize(
    ("environment", "options", "current", "card"),
    [
        ({}, {"rank": 2}, 0, 2),  # mp.spawn
        ({"RANK": "7"}, {}, 0, 3),  # SLURM, on the second machine
        ({"RANK": "7", "LOCAL_RANK": "0"}, {}, 0, 0),
        ({}, {"rank": 2}, 1, 1),  # The script has chosen its card.
    ],
)
def test_a_rank_takes_a_card_of_its_own(monkeypatch, environment, options, current, card):
    chosen = []
    monkeypatch.setattr(_group, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(_group, "device", lambda: torch.device("cuda", current))
    monkeypatch.setattr(_group.dist, "init_process_group", lambda *args, **kwargs: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert [_group.init_process_group(**options)] == chosen == [torch.device("cuda", card)]
