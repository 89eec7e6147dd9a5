"""Chooses the few rows that stand for a run when it is sized, and makes up their longest rollouts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import ceil
from typing import TypeVar

import numpy as np

from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.rollout.unmasking import step_count
from rl_dlm.training.data_order import DataOrder

T = TypeVar("T")
MAX_DRAWS = 100_000
TYPICAL_ROWS = 16


def dealt(rows: Sequence[T], processes: int) -> list[Sequence[T]]:
    return [rows[rank::processes] for rank in range(min(processes, len(rows)))]


def shards(rows: Sequence[T], order: DataOrder, batches: int, processes: int) -> list[Sequence[T]]:
    """Lists each process's rows in each batch of the run, whose order the seed fixes, up to `MAX_DRAWS` rows."""
    numbers = range(min(batches, MAX_DRAWS // order.config.prompts_per_step + 1))
    drawn = ([rows[row] for row in order.draw(number).values()] for number in numbers)
    return [shard for batch in drawn for shard in dealt(batch, processes)]


def heaviest(groups: Iterable[Sequence[T]], size: int, length: Callable[[T], int]) -> list[T]:
    """Returns the `size` neighbouring rows that are longest together, with the longest of all rows among them.

    A packed pass grows with the sum of its rows' lengths, and a cache or a padded pass with the longest.
    """
    runs = [group[first : first + size] for group in groups for first in range(0, len(group), size)]
    if not runs:
        return []
    chosen = list(max(runs, key=lambda run: sum(map(length, run))))
    chosen[int(np.argmax(list(map(length, chosen))))] = max((row for run in runs for row in run), key=length)
    return chosen


def typical(rows: Sequence[T], length: Callable[[T], int], count: int = TYPICAL_ROWS) -> list[T]:
    """Returns a few rows whose lengths are spread as those of all the rows are."""
    ordered, count = sorted(rows, key=length), min(len(rows), count)
    return [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]


def longest_episode(sampler: Sampler, prompt: list[int], turns: TurnsConfig | None) -> list[Rollout]:
    """Makes up an episode whose turns fill their canvases, and whose answers fill `max_tokens` or are a result each."""
    if turns is None:
        return [longest_rollout(sampler, prompt)]
    room, each = sampler.room_after(len(prompt)) - sampler.block_size, sampler.config.max_new_tokens
    end = len(prompt) + (budget := max(1, min(room, turns.max_tokens or room)))
    count = min(turns.max_turns or budget, ceil(budget / each))
    spare = max(0, budget - count * each) // max(1, count - 1)
    result = [prompt[-1]] * (spare if turns.max_tokens else min(spare, turns.max_result_tokens))
    rollouts: list[Rollout] = []
    for _ in range(count):
        rollout = longest_rollout(sampler, prompt, length := min(each, end - len(prompt)))
        cached = sampler.spec.first_block_start(len(prompt) - len(result) - 1, sampler.block_size)
        rollouts.append(replace(rollout, reused=max(0, cached) if rollouts and sampler.spec.block_causal else 0))
        prompt = prompt + rollout.completion_ids[:length] + result
    return rollouts


def longest_rollout(sampler: Sampler, prompt: list[int], length: int | None = None) -> Rollout:
    """Makes up a rollout that fills its canvas, and takes every denoising step that the block sampler may."""
    size, canvas_end = sampler.block_size, sampler.canvas_end(len(prompt), length)
    per_block, steps = np.arange(sampler.config.steps_per_block or size), [-1]
    for start in range(sampler.spec.first_block_start(len(prompt), size), canvas_end, size):
        end = min(start + size, canvas_end)
        counts = step_count(np.array(end - start), len(per_block), per_block)
        steps += (steps[-1] + 1 + per_block.repeat(counts))[: end - max(start, len(prompt))].tolist()
    word = min(set(range(len(sampler.spec.stop_ids) + 2)) - {sampler.spec.mask_id, *sampler.spec.stop_ids})
    ids = [word] * (canvas_end - len(prompt))
    rollout = Rollout(prompt, ids, "", True, ids, steps[1:], [-1.0] * len(ids), size, len(ids), steps[-1] + 1)
    return sampler.with_largest_record(replace(rollout, entropies=[1.0] * len(ids), fallbacks=[True] * len(ids)))
