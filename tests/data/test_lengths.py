import pytest

from rl_dlm.data.lengths import fitting
from rl_dlm.errors import UserError


def test_overlong_prompts_are_dropped_and_counted(caplog):
    assert fitting([3, 4], 4, "refuse") == [0, 1]
    assert not caplog.text
    assert fitting([3, 9, 4, 5], 4, "drop") == [0, 2]
    assert "2 of 4 prompts" in caplog.text


def test_overlong_prompts_are_refused_on_request_or_when_none_fits():
    with pytest.raises(UserError, match="prompt 2, has 9"):
        fitting([3, 9], 4, "refuse")
    with pytest.raises(UserError, match="the shortest has 5"):
        fitting([5, 9], 4, "drop")
