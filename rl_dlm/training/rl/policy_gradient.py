"""The RL step: sample, reward, advantage, plan, score and update."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Episode, Group, plans_of, turns_of
from rl_dlm.episodes.examples import Example
from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import chunk_whole
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import make_scorer
from rl_dlm.estimators.teacher_scorer import TeacherScorer
from rl_dlm.objectives.distillation import teacher_sums, with_mean_divergence
from rl_dlm.objectives.inputs import Loss, LossInputs
from rl_dlm.objectives.losses import make_loss
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row
from rl_dlm.runs.folder import RunFolder
from rl_dlm.training.algorithm import Algorithm, Notify, Step
from rl_dlm.training.backends.memory import explain_oom
from rl_dlm.training.data_order import DataOrder
from rl_dlm.training.metrics.usage import timed
from rl_dlm.training.rl.balance import balanced
from rl_dlm.training.rl.batch import Batch
from rl_dlm.training.rl.batch_file import load_batches, save_batches
from rl_dlm.training.rl.credit import assign_advantages
from rl_dlm.training.rl.monitor import BatchMonitor
from rl_dlm.training.rl.sampler_gap import SamplerGap
from rl_dlm.training.rl.scoring import by_plan, loss_inputs
from rl_dlm.training.setup import Setup
from rl_dlm.training.worker import Summary
from rl_dlm.user_functions import is_custom


class PolicyGradient(Algorithm):
    """Samples a batch of episodes every `updates_per_batch` steps, and makes a policy-gradient update in each step."""

    def __init__(self, setup: Setup) -> None:
        assert setup.worker is not None
        recipe, backend, self.worker = setup.recipe, setup.backend, setup.worker
        sampling, objective = recipe.sampling, recipe.rl
        scorer = make_scorer(backend.policy, sampling, recipe.training.positions_per_pass, backend.max_over_ranks)
        super().__init__(setup, replace(scorer, with_entropies=is_custom(objective.name)))
        self.reference_scorer = self.scorer
        if setup.teacher and objective.beta is not None:
            with_term = objective.entropy_weight is not None
            self.scorer = TeacherScorer(
                **vars(self.scorer), teacher=setup.teacher, beta=objective.beta, with_entropy_term=with_term
            )
        self.policy_loss = make_loss(objective, recipe.estimator, sampling.max_new_tokens)
        self.sampler_gap = SamplerGap(backend, scorer, sampling.cache, recipe.estimator.cache)
        self.order = DataOrder([each.task for each in setup.train_examples], recipe, objective.updates_per_batch)
        self.monitor, self.batch = BatchMonitor(recipe, self.worker, self.order), Batch(0)
        if sampling.cache != recipe.estimator.cache and not objective.sampler_correction:
            ranks.warn(
                f"Rollouts are sampled through the {sampling.cache} cache and scored without it, so they are "
                "off-policy. Set sampling.cache=exact, or use a block-wise estimator and leave estimator.cache out."
            )

    def step(self, step: int, notify: Notify) -> Step:
        number, earlier_updates = self.order.batch_at(step)
        logged, seconds = Step({}), {"seconds/rollout": 0.0, "seconds/reward": 0.0}
        if not earlier_updates:
            batch = self.batch = Batch(number)
            while indices := batch.missing(self.recipe):  # one round, unless sampling is dynamic
                with timed(seconds, "seconds/rollout"):
                    groups = self.sample(batch, indices)
                with timed(seconds, "seconds/reward"):
                    batch.add_round(groups, self.reward(batch, groups))
            self.monitor.require_rewards(batch)
            self.order.observe(batch.verdicts())
            assign_advantages(batch, self.recipe)
            self.plan([group for group in batch.groups if any(turn.is_trained for turn in turns_of(group))])
            batch.gaps = batch.gaps or self.sampler_gap(batch.groups)
            logged = self.monitor.describe(batch)
        self.scores_reference = not earlier_updates
        trained = [episode for episode in chain(*self.batch.groups) if episode.turns[0].is_trained]
        with balanced(trained, self.backend.policy, self.row_of) as episodes:
            # It calls `loss` on each micro-batch.
            update = self.update(episodes, self.batch.counts.completions, self.batch.task_counts, step, notify)
        return Step(logged.metrics | seconds | with_mean_divergence(update), logged.records)

    def loss(self, items: Sequence[Episode]) -> Loss:
        inputs = self.score(items)
        try:
            return Loss.summed(*self.policy_loss(inputs))
        except UserError as error:  # the other ranks still wait for this one's backward pass
            return Loss(inputs.new.log_probs[:0].sum(), {}, str(error))

    def sample(self, batch: Batch, indices: range) -> list[Group]:
        """Samples a group for each of this rank's rows among these of the batch."""
        examples = self.draw(batch, indices)
        return self.worker.sample(self.recipe.sampling, examples, self.recipe.rl.group_size, grouped=True)

    def reward(self, batch: Batch, groups: Sequence[Group]) -> Summary:
        return self.worker.reward(groups)

    def plan(self, groups: Sequence[Group]) -> None:
        """Gives each turn that has no plan the estimator's: the masked views whose scores estimate its likelihood."""

        def plan_all() -> None:
            for group in (group for group in groups if group[0].turns[0].plan is None):
                for number in range(max(len(episode.turns) for episode in group)):
                    turns = [episode.turns[number] for episode in group if number < len(episode.turns)]
                    responses = [Response.from_rollout(self.backend.policy.spec, turn.rollout) for turn in turns]
                    plans = plan_group(self.recipe.estimator, responses, group[0].key, number)
                    for turn, plan in zip(turns, plans, strict=True):
                        turn.plan = plan

        ranks.sync_errors(plan_all)

    def score(self, episodes: Sequence[Episode]) -> LossInputs:
        """Scores the plans of all turns. A batch's first update also keeps their old and reference scores."""
        plans = plans_of(turns := turns_of(episodes))
        if self.setup.reference and self.scores_reference:
            for turn, log_probs in zip(
                turns, by_plan(self.setup.reference.scores(self.reference_scorer, plans)), strict=True
            ):
                turn.reference = log_probs
        new = self.scorer(plans)
        if any(turn.old is None for turn in turns):  # the weights are still those that sampled
            for turn, log_probs in zip(turns, by_plan(new), strict=True):
                turn.old = log_probs
        return loss_inputs(new, episodes, self.batch.counts, self.recipe.rl)

    def held_out_losses(self, sampled: Sequence[Group]) -> dict[str, float]:
        """Returns the divergence from the teacher, if there is one, on the held-out completions."""
        if self.setup.teacher is None:
            return {}
        self.plan(sampled)
        sums = Counter[str]()
        for plans in self.agreed_passes(plans_of(turns_of(chain(*sampled)))):
            with explain_oom("the update"):
                scores = self.backend.infer(partial(self.scorer, plans))
            sums.update({name: values.sum().item() for name, values in teacher_sums(scores).items()})
        return with_mean_divergence(ranks.add_up(sums))

    def agreed_passes(self, plans: Sequence[Plan]) -> list[list[Plan]]:
        """Divides plans into passes without a gradient. Every rank gets as many, so some may be empty."""
        passes = chunk_whole(plans, self.scorer.positions_per_pass)
        return passes + [[]] * (ranks.maximum(len(passes)) - len(passes))

    def plans_of(self, item: Episode) -> list[Plan]:
        return plans_of(item.turns)

    def task_of(self, item: Episode) -> str | None:
        return item.task

    def row_of(self, key: Key) -> Row:
        return self.setup.train_examples[self.batch.rows[key[2]]].row

    def draw(self, batch: Batch, indices: range) -> dict[Key, Example]:
        """Chooses the rows at these indices of the global batch, and returns this rank's."""
        drawn = self.order.draw(batch.number, indices)
        batch.rows |= {key[2]: row for key, row in drawn.items()}
        return {key: self.setup.train_examples[drawn[key]] for key in ranks.shard(list(drawn))}

    def unfinished_batches(self, step: int) -> list[Batch]:
        """Returns the batches that the updates after `step` need, and that the weights can no longer sample."""
        return [self.batch] if self.order.batch_at(step)[1] else []

    def save(self, checkpoint: Path, step: int) -> None:
        save_batches(checkpoint, self.unfinished_batches(step))

    def load(self, checkpoint: Path, step: int) -> None:
        begins_anew = self.order.origin.step == step  # the stored batches are of other rows or settings
        self.restore({} if begins_anew else load_batches(checkpoint, step, self.setup, self.order), step)
        self.monitor.restore(ranks.on_first_rank(RunFolder(self.recipe.training.output_dir).read_metrics))

    def restore(self, batches: dict[int, Batch], step: int) -> None:
        """Takes back what `unfinished_batches` gave, by number."""
        number, earlier_updates = self.order.batch_at(step)
        if earlier_updates:
            self.batch = batches.pop(number)
