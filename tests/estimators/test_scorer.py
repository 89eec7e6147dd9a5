import numpy as np
import pytest
import torch

from oracles import KINDS, MASK, PROMPTS, STOP, VOCAB, Plain, gradient, make_model
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import ESTIMATORS, EstimatorConfig
from rl_dlm.estimators.packing import block_causal
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer


def plans_for(model, rollouts, name="full_block"):
    return plan_group(EstimatorConfig(name=name), [Response.from_rollout(model.spec, r) for r in rollouts], (0, 0, 0))


def one_view_at_a_time(plain, plans, temperature):
    values = []
    for plan in plans:
        response = plan.response
        text = response.tokens.tolist()
        for view in plan.views:
            ids = text[: view.start] + view.ids.tolist()
            ids += [MASK] * (response.canvas_end - len(ids))
            log_probs = plain.log_probs(text[: response.prompt_length], ids, temperature)
            first = view.start
            if plain.spec.causal_prefix and first in view.scored and ids[first] != MASK:
                ids[first] = MASK  # it is read from the text before it, whatever stands in its place
                log_probs = plain.log_probs(text[: response.prompt_length], ids, temperature)
            if plain.spec.first_token_from_prefix and first >= response.prompt_length:
                ids[first] = text[first]  # the others are predicted once it is there
                if MASK in ids[first : first + len(view.ids)]:
                    log_probs = plain.log_probs(text[: response.prompt_length], ids, temperature)
            values += [log_probs[i, text[i]] for i in view.scored]
    return torch.stack(values)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("limit", "tile"), [(8192, 256), (40, 6)])
def test_packed_and_chunked_scores_and_gradients_equal_one_pass_a_view(kind, limit, tile, monkeypatch):
    monkeypatch.setattr(block_causal, "TILE_QUERIES", tile)
    model = make_model(kind)
    rollouts = generate(model, PROMPTS, SamplingConfig(max_new_tokens=10, threshold=0.9), samples=2)
    names = [
        name for name, each in ESTIMATORS.items() if name != "exact" and (each.blockwise or kind != "causal_prefix")
    ]
    plans = plans_for(model, rollouts) + [plans_for(model, [r], n)[0] for r, n in zip(rollouts, names, strict=False)]
    plain = Plain(model)
    ours, expected = Scorer(model, 0.7, limit)(plans).log_probs, one_view_at_a_time(plain, plans, 0.7)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        gradient(ours.mean(), model.backbone), gradient(expected.mean(), plain.backbone), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("kind", KINDS)
def test_exact_estimate_is_the_enumerated_elbo_whatever_the_batch(kind):
    model = make_model(kind, block_size=3)
    completions = [[1, 2, 3, 4, 5], [9, 8, 7], [5, 5, 6, 6, 7, 7]]
    for canvas in (None, 8):
        ours = estimate_log_likelihood(model, PROMPTS[:3], completions, "exact", temperature=0.8, max_new_tokens=canvas)
        pairs = zip(PROMPTS, completions, strict=False)
        expected = [Plain(model).elbo(p, c, canvas=canvas, temperature=0.8) for p, c in pairs]
        torch.testing.assert_close(ours, torch.stack(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{"order": "random"}, {"order": "entropy", "threshold": 0.3}])
def test_a_replayed_trajectory_gives_the_rollouts_log_probabilities(kind, settings):
    model = make_model(kind)
    rollouts = generate(model, PROMPTS, SamplingConfig(max_new_tokens=10, temperature=0.8, **settings))
    scores = Scorer(model, 0.8)(plans_for(model, rollouts, "trajectory"))
    for replayed, rollout in zip(scores.sum_by_position(scores.log_probs), rollouts, strict=True):
        assert replayed[: len(rollout.log_probs)].tolist() == pytest.approx(rollout.log_probs, abs=2e-4)


def test_the_mask_logit_is_no_part_of_a_score():
    model = make_model()
    before = estimate_log_likelihood(model, PROMPTS[:1], ["12345"])
    model.backbone.lm_head.register_forward_hook(lambda _, x, y: y.index_fill(-1, torch.tensor([MASK]), 100.0))
    assert torch.equal(before, estimate_log_likelihood(model, PROMPTS[:1], ["12345"]))


def test_the_block_with_the_first_stop_token_is_the_last_and_is_scored_whole():
    completions = [[1, STOP, 2, 3], [1, STOP, 2, 3, 4, 5, 6, 7], [1, STOP, 2, 4], []]
    cut, longer, other, empty = estimate_log_likelihood(make_model(), [PROMPTS[1]] * 4, completions, "exact").tolist()
    assert cut == pytest.approx(longer, abs=1e-5)
    assert cut != pytest.approx(other, abs=1e-2)
    assert empty == 0


def test_a_group_takes_one_pass_and_the_head_sees_scored_positions_only():
    model = make_model()
    texts = [np.array(PROMPTS[3] + [digit] * 12) for digit in range(5)]
    responses = [Response(model.spec, text, 8, 4, 20) for text in texts]
    plans = [Plan(each, [each.view(block[:1], 1.0) for block in each.blocks]) for each in responses]
    with counting_positions(model) as (body, head):
        scores = Scorer(model)(plans)
    assert body == [8 + 5 * (8 + 12)]
    assert head == [len(scores.log_probs)]


@pytest.mark.parametrize("kind", ["block_causal", "block_causal_shifted", "causal_prefix"])
def test_what_completions_have_in_common_runs_once_and_changes_no_score(kind):
    model = make_model(kind)
    completions = [[1] * 4 + [2] * 4 + [3] * 4, [1] * 4 + [2] * 4 + [4] * 4, [5] * 4 + [2] * 4 + [3] * 4]
    responses = [Response(model.spec, np.array(PROMPTS[3] + each), 8, 4, 20) for each in [*completions, completions[0]]]
    plans = [Plan(each, [each.view(block[2:], 1.0) for block in each.blocks] * 2) for each in responses]
    with counting_positions(model) as (body, _):
        ours = Scorer(model)(plans).log_probs
    # The second completion adds its last view, the third all but the prompt, and the fourth nothing.
    assert body == [8 + (8 + 12) + 4 + (8 + 12)]
    plain = Plain(model)
    expected = one_view_at_a_time(plain, plans, 1.0)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        gradient(ours.mean(), model.backbone), gradient(expected.mean(), plain.backbone), atol=1e-4, rtol=1e-3
    )


def test_attention_grows_with_the_group_and_not_with_its_square():
    model = make_model()

    def pairs(size):
        row = block_causal.PackedRow()
        config = SamplingConfig(max_new_tokens=12, stop_at_eos=False)
        for plan in plans_for(model, generate(model, [PROMPTS[3]], config, size)):
            row.add(plan)
        return sum(len(queries) * len(keys) for queries, keys in row.tiles)

    assert pairs(20) <= 10 * pairs(2)


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_the_backward_pass_is_left_one_chunk_and_no_logits(kind):
    model = make_model(kind)

    def saved_shapes(samples):
        rollouts = generate(model, [PROMPTS[3]], SamplingConfig(max_new_tokens=12, stop_at_eos=False), samples)
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
            Scorer(model, positions_per_pass=128)(plans_for(model, rollouts))
        return shapes

    few, many = saved_shapes(6), saved_shapes(24)
    assert sum(map(np.prod, many)) < 1.3 * sum(map(np.prod, few))
    assert not any(shape[-1:] == (VOCAB,) for shape in many)


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_nothing_to_score_gives_a_zero_gradient(kind):
    model = make_model(kind)
    response = Response(model.spec, np.array([1, 2]), 2, 4, 2)
    for plans in ([], [Plan(response, [])]):
        assert not gradient(Scorer(model)(plans).total().sum(), model.backbone).any()


@pytest.mark.parametrize(
    ("completions", "settings", "message"),
    [
        (["1", "2"], {}, "one length"),
        ([[MASK]], {}, "mask token"),
        (["123"], {"max_new_tokens": 2}, "Raise it"),
        (["1"], {"temperature": 0}, "above 0"),
        (["1"], {"block_size": 8}, "blocks of 4"),
        (["1"], {"estimator": "trajectory"}, "sampled rollouts"),
        (["1"], {"estimator": "ful_block"}, "Did you mean 'full_block'"),
    ],
)
def test_refusals(completions, settings, message):
    with pytest.raises((UserError, ValueError), match=message):
        estimate_log_likelihood(make_model(), PROMPTS[:1], completions, **settings)
