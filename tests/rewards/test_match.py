import pytest

from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.data.toy_texts import valid_motif, valid_story
from rl_dlm.rewards.grader import Grader


def test_match_with_partial_credit_and_speed_paid_only_when_correct():
    rewards = [{"name": "speed", "weight": 0.1}, {"name": "match", "options": {"partial": True}}]
    grades = Grader(rewards).grade([{"answer": "0071"}] * 4, [" 0071\n", "0072", "00711", ""], tokens_per_pass=[3] * 4)
    assert grades.correct == [True, False, False, False]
    assert grades.total == pytest.approx([1.3, 0.75, 0.8, 0])


@pytest.mark.parametrize(("task", "reward"), [("grammar", valid_story), ("motif", valid_motif)])
def test_toy_references_are_valid_unseen_and_broken_by_one_change(task, reward):
    train, held_out = (load_rows(DataConfig(task=task), split) for split in ("train", "eval"))
    prompts, texts = ([row[key] for row in held_out] for key in ("prompt", "completion"))
    assert not set(texts) & {row["completion"] for row in train}
    assert all(reward(prompts=prompts, completions=texts))
    assert not any(reward(prompts=prompts, completions=[text[:5] + "9" + text[6:] for text in texts]))
