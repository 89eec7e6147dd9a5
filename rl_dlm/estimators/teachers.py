"""The three kinds of teacher, which differ in what they see when they predict one of the student's scored tokens."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.trajectory import step_views
from rl_dlm.models.diffusion_lm import DiffusionLM


class TeacherPlan(NamedTuple):
    """Holds what a teacher scores in place of a student's plan."""

    plan: Plan
    entries: np.ndarray  # [scored]: for each of the student's entries, the one of `plan` that teaches it


def scored_positions(plan: Plan) -> np.ndarray:
    """Lists the [scored] positions of all the plan's views."""
    return np.concatenate([np.zeros(0, int), *(view.scored for view in plan.views)])


def _up_to_the_stop(plan: Plan) -> np.ndarray:
    """Marks the [scored] entries that no stop token of the response precedes."""
    response = plan.response
    stops = response.positions[np.isin(response.tokens[response.positions], response.spec.stop_ids)]
    return scored_positions(plan) <= min(stops, default=len(response.tokens))


def _by_position(student: Plan, teacher: Plan) -> TeacherPlan:
    """Pairs the entries of two plans by position. The teacher's has each position once."""
    taught = scored_positions(teacher)
    order = taught.argsort()
    return TeacherPlan(teacher, order[taught[order].searchsorted(scored_positions(student))])


@dataclass(frozen=True)
class Teacher:
    """A model whose distributions are the student's targets. It gets no gradient."""

    model: DiffusionLM
    shared: Tensor | None = None
    """Marks, in [vocab], the tokens that both models have and predict. None if those are all that either does."""
    foreign_ids: tuple[int, ...] = ()
    """The ids of added tokens that the two tokenizers differ in."""

    def plan(self, student: Plan) -> TeacherPlan:
        """Returns the teacher's views for a plan that has some."""
        raise NotImplementedError

    def teaches(self, student: Plan) -> np.ndarray:
        """Marks the [scored] entries of a plan that the teacher has a target for."""
        return np.ones(len(scored_positions(student)), bool)

    def _readable(self, ids: np.ndarray, response: Response) -> np.ndarray:
        """Puts a stop token in place of ids that mean something else to the teacher, or nothing. Samples hold few."""
        readable = (ids < self.model.backbone.config.vocab_size) & ~np.isin(ids, self.foreign_ids)
        return np.where(readable, ids, response.spec.stop_ids[0])

    def _as_its_own(self, response: Response) -> Response:
        return replace(response, spec=self.model.spec, tokens=self._readable(response.tokens, response), cache="exact")


class DiffusionTeacher(Teacher):
    """Sees the student's own views, as in TOPD (https://arxiv.org/abs/2607.16872)."""

    def plan(self, student: Plan) -> TeacherPlan:
        response, views, positions = student.response, list(student.views), scored_positions(student)
        entries, mask_id, spec = np.arange(len(positions)), response.spec.mask_id, self.model.spec
        # A student that predicts a block's first token from the text before it also scores that token where a view
        # shows it. Another teacher would copy it from there, so it gets the wholly masked block.
        shown = np.concatenate([view.ids[view.scored - view.start] != mask_id for view in views])
        if shown.any() and not spec.reveals_first_token_first:
            firsts, index = np.unique(positions[shown], return_inverse=True)
            views += [response.view(block, 1, block[:1]) for block in response.blocks if block[0] in firsts]
            entries[shown] = len(positions) + index
        views = [
            replace(view, ids=np.where(view.ids == mask_id, spec.mask_id or 0, self._readable(view.ids, response)))
            for view in views
        ]
        return TeacherPlan(Plan(self._as_its_own(response), views), entries)


class CausalTeacher(Teacher):
    """Reads the finished text once, and so predicts each token from all that precede it."""

    def plan(self, student: Plan) -> TeacherPlan:
        response = replace(self._as_its_own(student.response), block_size=1)
        start, positions = response.prompt_length, np.unique(scored_positions(student))
        text = View(start, response.tokens[start : positions[-1] + 1], positions, np.ones(len(positions)))
        return _by_position(student, Plan(response, [text]))

    def teaches(self, student: Plan) -> np.ndarray:
        """Leaves out what pads the last block after a stop token, where a causal LM would begin another text."""
        return _up_to_the_stop(student)


class SelfTeacher(Teacher):
    """Is the student itself, at the step that revealed a token, as in TSD (https://arxiv.org/abs/2609.15177)."""

    def plan(self, student: Plan) -> TeacherPlan:
        response = student.response
        assert response.reveal_steps is not None
        wanted = np.isin(response.positions, scored_positions(student)).astype(float)
        return _by_position(
            student, Plan(response, step_views(response, response.reveal_steps[response.positions], wanted))
        )

    def teaches(self, student: Plan) -> np.ndarray:
        """Leaves out text after a stop token. No reward sees it, and a model that learns it comes to write on."""
        response = student.response
        return _up_to_the_stop(student) | np.isin(response.tokens[scored_positions(student)], response.spec.stop_ids)
