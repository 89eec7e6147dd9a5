import json
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from layouts import NEWER
from oracles import KINDS, MASK, PROMPTS, STOP, Plain, make_model
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.errors import UserError
from rl_dlm.rollout.unmasking import draw

ORDERS = ["confidence", "top_probability", "entropy", "margin", "left_to_right"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", range(5))
def test_batched_cached_greedy_equals_one_uncached_row_at_a_time(kind, case):
    rng = np.random.default_rng(case)
    size = int(rng.choice([3, 4, 5]))
    model = make_model(kind, size, seed=case)
    new, steps, threshold = int(rng.integers(5, 14)), int(rng.integers(1, size + 1)), [None, 0.3][case % 2]
    config = SamplingConfig(
        max_new_tokens=new, steps_per_block=steps, temperature=0, order=ORDERS[case], threshold=threshold, batch_size=3
    )
    for prompt, rollout in zip(PROMPTS, generate(model, PROMPTS, config), strict=True):
        response, reveal_steps = Plain(model).greedy(prompt, new, steps, ORDERS[case], threshold)
        assert (rollout.response_ids, rollout.reveal_steps) == (response, reveal_steps)
        kept = response[:new]
        assert rollout.completion_ids == (kept[: kept.index(STOP) + 1] if STOP in kept else kept)
        assert rollout.truncated == (STOP not in kept)


@pytest.mark.parametrize("family", ["llada", "llada_moe", "llada2", "dream", "sdar", "a2d_qwen3", *NEWER])
def test_generations_equal_the_authors(shared, family):
    folder = shared / "checkpoints" / family
    expected = json.loads((folder / "expected.json").read_text())
    cases = [case for case in expected["generations"] if case.get("even_split_gives_same_output", True)]
    cases += [case for case in expected.get("other_generations", ()) if "sub_block_size" in case]
    assert cases
    for case in cases:
        size = case["block_size"] or case["gen_length"]
        model = load_model(folder, block_size=size, attention="bidirectional" if family == "a2d_qwen3" else None)
        config = SamplingConfig(
            max_new_tokens=case["gen_length"],
            steps_per_block=None if "sub_block_size" in case else case["steps_per_block"] or case["total_steps"],
            sub_block_size=case.get("sub_block_size"),
            temperature=0,
            order=case["score"],
            threshold=case["threshold"],
        )
        (rollout,) = generate(model, [case["prompt_ids"]], config)
        assert rollout.completion_ids == case["output_ids"]
        assert rollout.response_ids == case["output_ids"] + case.get("overrun_ids", [])
        if family != "dream":
            steps = np.array(rollout.reveal_steps)
            assert [np.flatnonzero(steps == s).tolist() for s in range(rollout.passes)] == case["commit_order"]


@pytest.mark.parametrize("kind", ["block_causal_shifted", "bidirectional"])
@pytest.mark.parametrize("order", ["tempered", "confidence", "random"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(kind, order):
    model = make_model(kind)

    def sample(batch_size, seed=0):
        config = SamplingConfig(max_new_tokens=12, order=order, batch_size=batch_size)
        return [(r.prompt_ids, r.response_ids, r.reveal_steps) for r in generate(model, PROMPTS, config, 3, seed)]

    state = torch.get_rng_state()
    assert sample(64) == sample(7) == sample(2) != sample(64, seed=1)
    assert [prompt for prompt, *_ in sample(64)] == [prompt for prompt in PROMPTS for _ in range(3)]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "top_k": 3}, {"temperature": 1.5, "top_p": 0.7}])
def test_tokens_follow_the_filtered_distribution(settings):
    model, prompt = make_model("bidirectional"), PROMPTS[1]
    p = Plain(model).log_probs(prompt, [*prompt, MASK], settings.get("temperature", 1))[-1].exp().detach().double()
    kept = []
    for token in p.argsort(descending=True).tolist()[: settings.get("top_k", len(p) - 1)]:
        if p[kept].sum() < settings.get("top_p", 2):
            kept.append(token)
    rollouts = generate(model, [prompt], SamplingConfig(max_new_tokens=1, batch_size=4000, **settings), 4000)
    counts = Counter(rollout.response_ids[0] for rollout in rollouts)
    assert set(counts) <= set(kept)
    assert chisquare([counts[token] for token in kept], (p[kept] / p[kept].sum() * 4000).tolist()).pvalue > 1e-3


def test_random_order_is_uniform():
    config = SamplingConfig(max_new_tokens=3, order="random", batch_size=1200)
    orders = Counter(tuple(r.reveal_steps) for r in generate(make_model("bidirectional"), PROMPTS[:1], config, 1200))
    assert len(orders) == 6
    assert chisquare(list(orders.values())).pvalue > 1e-3


@pytest.mark.parametrize("order_temperature", [0.1, 0.5])
def test_the_tempered_order_draws_positions_by_a_softmax_of_their_top_probabilities(order_temperature):
    model, prompt, draws = make_model("bidirectional"), PROMPTS[2], 3000
    top = Plain(model).log_probs(prompt, prompt + [MASK] * 4)[-4:].exp().amax(1).detach().double()
    expected = (top / order_temperature).softmax(0) * draws
    config = SamplingConfig(max_new_tokens=4, order_temperature=order_temperature, temperature=0.7, batch_size=draws)
    firsts = np.bincount([r.reveal_steps.index(0) for r in generate(model, [prompt], config, draws)], minlength=4)
    assert chisquare(firsts, expected.tolist()).pvalue > 1e-3
    assert order_temperature > 0.1 or chisquare(firsts).pvalue < 1e-6


def test_the_tempered_order_does_not_depend_on_the_drawn_token():
    model, prompt, draws = make_model("bidirectional"), PROMPTS[2], 4000
    rollouts = generate(model, [prompt], SamplingConfig(max_new_tokens=2, batch_size=draws), draws)
    tokens = [r.response_ids[0] for r in rollouts if r.reveal_steps[0] == 0]
    odds = np.delete(Plain(model).log_probs(prompt, prompt + [MASK] * 2)[-2].detach().double().exp().numpy(), MASK)
    counts = np.delete(np.bincount(tokens, minlength=len(odds) + 1), MASK)
    assert chisquare(counts, odds / odds.sum() * len(tokens)).pvalue > 1e-3


def test_the_default_order_is_confidence_when_greedy():
    default, confident = (
        generate(make_model(), PROMPTS, SamplingConfig(max_new_tokens=12, temperature=0, **settings), seed=seed)
        for seed, settings in enumerate([{}, {"order": "confidence"}])
    )
    assert default == confident


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_favours_the_mask_never_writes_it(temperature):
    model = make_model()
    model.backbone.lm_head.register_forward_hook(lambda _, x, y: y.index_fill(-1, torch.tensor([MASK]), 100.0))
    assert (model.logits(torch.tensor(PROMPTS[:1])).argmax(-1) == MASK).all()
    rollouts = generate(model, PROMPTS, SamplingConfig(max_new_tokens=8, temperature=temperature))
    assert all(MASK not in rollout.response_ids for rollout in rollouts)


def test_block_causal_cost_is_one_prompt_and_no_extra_pass():
    model = make_model()
    config = SamplingConfig(max_new_tokens=12, steps_per_block=2, stop_at_eos=False, temperature=5)
    with counting_positions(model) as (body, head):
        generate(model, [PROMPTS[3]], config, samples=5)
    # The prompt and the first step once; then each block's first step also caches the block before.
    assert body == [8, 4, 20, 40, 20, 40, 20]
    assert head == [20, 10] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_rows_in_one_state_run_once_and_may_part_in_any_block(kind):
    model, settings = make_model(kind), {"max_new_tokens": 12, "stop_at_eos": False, "order": "top_probability"}
    positions, rollouts = {}, {}
    for size in (1, 12):
        with counting_positions(model) as (body, _):
            config = SamplingConfig(temperature=0.25, batch_size=size, **settings)
            rollouts[size] = generate(model, [PROMPTS[3]], config, samples=12)
        positions[size] = sum(body)
    assert len({tuple(r.response_ids) for r in rollouts[1]}) > len({tuple(r.response_ids[:4]) for r in rollouts[1]})
    assert [r.response_ids for r in rollouts[12]] == [r.response_ids for r in rollouts[1]]
    assert [r.log_probs for r in rollouts[12]] == [pytest.approx(r.log_probs, abs=1e-3) for r in rollouts[1]]
    assert positions[12] <= 0.85 * positions[1]


@pytest.mark.parametrize("kind", ["block_causal", "block_causal_shifted"])
@pytest.mark.parametrize("settings", [{"steps_per_block": 1}, {"steps_per_block": 3}, {"multi_block": {"slots": 3}}])
def test_a_shared_first_step_changes_no_sample(kind, settings):
    together, alone = (
        generate(make_model(kind), PROMPTS, SamplingConfig(max_new_tokens=12, batch_size=size, **settings), 3)
        for size in (7, 1)
    )
    assert [r.response_ids for r in together] == [r.response_ids for r in alone]
    assert [r.log_probs for r in together] == [pytest.approx(r.log_probs, abs=1e-4) for r in alone]


def test_finished_rows_leave_and_waiting_prompts_take_their_places():
    model, prompts = make_model("bidirectional"), [[4, 1, *divmod(number, 10)] for number in range(24)]
    with counting_positions(model) as (body, _):
        rollouts = generate(model, prompts, SamplingConfig(max_new_tokens=24, batch_size=4))
    passes = [rollout.passes for rollout in rollouts]
    assert len(set(passes)) > 1
    assert sum(body) == sum(passes) * 28
    assert len(body) < sum(max(passes[i : i + 4]) for i in range(0, 24, 4))


@pytest.mark.parametrize("kind", ["bidirectional", "bidirectional_shifted"])
@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_approximate_caches_equal_a_plain_pass_over_stale_keys(kind, cache):
    model, prompt = make_model(kind), PROMPTS[2]
    config = SamplingConfig(max_new_tokens=8, steps_per_block=2, temperature=0, stop_at_eos=False, cache=cache)
    with counting_positions(model) as (body, _):
        rollout = generate(model, [prompt, PROMPTS[0]], config)[0]
    shift = model.spec.logit_shift
    assert body == [25, 2 * ((8 if cache == "prefix" else 4) + shift), 25, 2 * (4 + shift)]

    plain, stored, fresh = Plain(model), {}, slice(None)

    def stale(module, _, output):
        stored.setdefault(module, output.clone())[:, fresh] = output[:, fresh]
        return stored[module]

    for name, module in plain.backbone.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            module.register_forward_hook(stale)
    steps = np.array(rollout.reveal_steps)
    for step in range(4):
        start = len(prompt) + step // 2 * 4
        fresh = slice(start - shift, start + 4 if cache == "dual" else None) if step % 2 else slice(None)
        with torch.no_grad():
            log_probs = plain.log_probs(prompt, prompt + np.where(steps < step, rollout.response_ids, MASK).tolist())
        for i in np.flatnonzero(steps == step):
            assert rollout.log_probs[i] == pytest.approx(log_probs[len(prompt) + i].max().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (PROMPTS, {"block_size": 8}, "model.block_size=8"),
        (PROMPTS, {"steps_per_block": 5}, "a block has 4"),
        (PROMPTS, {"cache": "dual"}, "exact cache"),
        (PROMPTS, {"max_new_tokens": 5000}, "Lower sampling.max_new_tokens"),
        ("123", {}, "Put it in a list"),
        ([[]], {}, "no tokens"),
        ([[{"role": "user", "content": "1"}]], {}, "no chat template"),
    ],
)
def test_refusals(prompts, settings, message):
    with pytest.raises(UserError, match=message):
        generate(make_model(), prompts, SamplingConfig(**settings))


@pytest.mark.parametrize("size", [200, 512, 700])
def test_an_even_sweep_of_uniform_numbers_gives_each_token_its_share(size):
    logits = 2 * torch.randn(size, generator=torch.Generator().manual_seed(size))
    logits[[0, 150, size - 1]] = -torch.inf
    tokens = draw(logits.expand(5001, -1), torch.linspace(0, 1, 5001), SamplingConfig()).token
    assert logits[tokens].isfinite().all()
    torch.testing.assert_close(tokens.bincount(minlength=size) / 5001, logits.softmax(0), atol=2 / 5001, rtol=0)
