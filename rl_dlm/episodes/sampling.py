"""Samples episodes of one turn. `dialogue` extends this to several."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from rl_dlm.data.config import DataConfig
from rl_dlm.episodes.appending import Appender
from rl_dlm.episodes.episode import Episode, Group, Turn
from rl_dlm.episodes.examples import Example, PromptEncoder
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request, Sampler, Started


class Episodes:
    """Holds a batch of `count` episodes for each example while they are sampled."""

    def __init__(self, examples: Mapping[Key, Example], count: int) -> None:
        self.examples, self.count = examples, count
        names = [(key, sample) for key in examples for sample in range(count)]
        self.episodes = {(key, sample): Episode(examples[key].row, key, []) for key, sample in names}
        self.prompts = {(key, sample): examples[key].prompt_ids for key, sample in names}
        self.follow: Callable[..., Sequence[Request | None]] | None = None
        """Takes the sampler and what a `Follow` does, if an episode can have a next turn."""

    def requests(self, sampler: Sampler) -> list[Request]:
        return [sampler.request(ids, *name) for name, ids in self.prompts.items()]

    def sample(self, sampler: Sampler) -> list[list[Rollout]]:
        """Returns each episode's rollouts. Call it on every rank."""
        return sampler.sample_turns(self.requests(sampler), self.count, self.follow and partial(self.follow, sampler))

    def start(self, sampler: Sampler) -> Started:
        return sampler.start(self.requests(sampler), self.count, self.follow and partial(self.follow, sampler))

    def groups(self, turns: Sequence[Sequence[Rollout]]) -> list[Group]:
        """Gives the episodes the rollouts that were sampled for them."""
        for episode, rollouts in zip(self.episodes.values(), turns, strict=True):
            episode.turns = [Turn(rollout, task=self.examples[episode.key].task) for rollout in rollouts]
        return [[self.episodes[key, sample] for sample in range(self.count)] for key in self.examples]


class EpisodeSource:
    """Encodes rows for one model, and begins their episodes."""

    appender: Appender | None = None
    """Encodes what follows a turn, if there can be another."""

    def __init__(self, model: DiffusionLM, config: DataConfig) -> None:
        self.config, self.prompts = config, PromptEncoder(model.tokenizer, config)

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        return self.prompts.examples(rows, self.config)

    def begin(self, examples: Mapping[Key, Example], count: int) -> Episodes:
        return Episodes(examples, count)

    def sample(self, sampler: Sampler, examples: Mapping[Key, Example], count: int) -> list[Group]:
        """Draws a group for each example, outside a run."""
        episodes = self.begin(examples, count)
        return episodes.groups(episodes.sample(sampler))
