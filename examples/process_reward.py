"""A process reward on worked arithmetic such as `3+1=4,4+4=8`. process_reward.yaml uses it."""

import re

from transformers import AutoTokenizer


def right_steps(text, prompt):
    """Says of each step whether it adds the next digit to the sum that the last step wrote, and does so rightly."""
    total, *digits = re.findall(r"\d", prompt)
    verdicts = []
    for step, digit in zip(text.split(","), digits, strict=False):
        verdicts.append(step == f"{total}+{digit}={int(total) + int(digit)}")
        if written := re.fullmatch(r".*=(\d{1,9})", step):
            total = written[1]  # so one slip costs one step, and not all that follow it
    return verdicts


def worked_steps(tokenizer):
    """Builds a reward that pays each token 1 if it belongs to a right step. `tokenizer` is the model's, by name."""
    loaded = AutoTokenizer.from_pretrained(tokenizer)

    def by_token(rollout, prompt):
        verdicts = right_steps(rollout.text, prompt)
        # A comma, the stop token and the padding after it belong to the step that they end.
        steps = (loaded.decode(rollout.completion_ids[:index]).count(",") for index in range(len(rollout.response_ids)))
        return [float(step < len(verdicts) and verdicts[step]) for step in steps]

    return lambda prompts, rollouts: list(map(by_token, rollouts, prompts))
