"""Episodes of several turns on tiny random models, held against passes with no cache and no packing."""

import time
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from layouts import write_diffusion_gemma
from oracles import KINDS, PROMPTS, STOP, Plain, gradient, make_model
from rl_dlm import SamplingConfig, load_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.data.config import DataConfig
from rl_dlm.episodes.dialogue import episode_source
from rl_dlm.episodes.episode import summarise
from rl_dlm.episodes.targets import Targets
from rl_dlm.episodes.toolbox import Toolbox
from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import count_positions
from rl_dlm.estimators.config import ESTIMATORS, EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import make_scorer
from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rollout.sampler import make_sampler
from runs import assert_same_run, lines, metrics, train, trainer_for, weights


def user(text):
    return [{"role": "user", "content": text}]


def echo(messages):
    """Ends episodes after different numbers of turns, with answers of every length up to a block and a half."""
    text = messages[-1]["content"]
    return None if text.startswith(("1", "2", "4", "8")) else user(text[:5] + "7")


def episodes_of(model, respond=echo, prompts=PROMPTS, count=2, turns=(), **sampling):
    toolbox = Toolbox(TurnsConfig(**{"respond": respond, "max_turns": 3, **dict(turns)}))
    source = episode_source(model, DataConfig(train="unused.csv", chat=False), toolbox)
    examples = source.examples([{"prompt": prompt} for prompt in prompts])
    sampler = make_sampler(model, SamplingConfig(**{"max_new_tokens": 9, **sampling}))
    groups = source.sample(sampler, {(0, 0, index): each for index, each in enumerate(examples)}, count)
    return [episode for group in groups for episode in group]


def rollouts_of(episodes):
    return [turn.rollout for episode in episodes for turn in episode.turns]


def plans_for(model, episodes, **estimator):
    config = EstimatorConfig(**estimator)
    return [
        plan_group(config, [Response.from_rollout(model.spec, turn.rollout)], episode.key, number)[0]
        for episode in episodes
        for number, turn in enumerate(episode.turns)
    ]


CASES = [(kind, {}) for kind in KINDS]
CASES += [("bidirectional", {"cache": cache}) for cache in ("prefix", "dual")]
CASES += [("block_causal", each) for each in ({"threshold": 0.2}, {"stop": ["3", "55"]}, {"order": "left_to_right"})]
CASES += [("block_causal_shifted", {"batch_size": 3, "steps_per_block": 2, "order": "random"})]
CASES += [("block_causal", {"batch_size": 1}), ("block_causal", {"stop_at_eos": False, "order": "entropy"})]


@pytest.mark.parametrize(("kind", "sampling"), CASES)
def test_replayed_scores_equal_the_samplers_in_every_turn(kind, sampling):
    model = make_model(kind)
    episodes = episodes_of(model, **sampling)
    assert len({len(episode.turns) for episode in episodes}) > 1
    for episode in episodes:
        for (turn, later), answer in zip(pairwise(episode.turns), episode.messages[1::2], strict=True):
            assert later.rollout.prompt_ids == [
                *turn.rollout.prompt_ids,
                *turn.rollout.completion_ids,
                *map(int, answer["content"]),
            ]
    plans = plans_for(model, episodes, name="trajectory", cache=sampling.get("cache", "exact"))
    with torch.no_grad():
        scores = make_scorer(model, SamplingConfig())(plans)
    for row, rollout in zip(scores.sum_by_position(scores.log_probs), rollouts_of(episodes), strict=True):
        assert row[: len(rollout.log_probs)].tolist() == pytest.approx(rollout.log_probs, abs=1e-4)
    if kind not in ("encoder", "bidirectional", "bidirectional_shifted"):
        assert any(rollout.reused for rollout in rollouts_of(episodes))


@pytest.mark.parametrize("kind", KINDS)
def test_each_greedy_turn_is_that_of_a_plain_pass_over_all_earlier_ids(kind):
    plain = Plain(model := make_model(kind))
    rollouts = rollouts_of(episodes_of(model, lambda _: user("27182"), PROMPTS[:3], 1, temperature=0, max_new_tokens=6))
    assert len(rollouts) == 9
    for rollout in rollouts:
        assert (rollout.response_ids, rollout.reveal_steps) == plain.greedy(rollout.prompt_ids, 6, 4)


@pytest.mark.parametrize("method", ["multi_block", "uniform"])
def test_a_methods_sampler_draws_a_later_turn_as_it_would_draw_that_prompt_afresh(method, tmp_path):
    if method == "uniform":
        write_diffusion_gemma(tmp_path)
    model = load_model(tmp_path) if method == "uniform" else make_model("block_causal_shifted")
    sampling = {method: {"max_denoising_steps": 2} if method == "uniform" else {}, "max_new_tokens": 9}
    sampler = make_sampler(model, SamplingConfig(**sampling))
    for episode in episodes_of(model, lambda _: user("27182"), PROMPTS[:3], 1, **sampling):
        assert len(episode.turns) == 3
        for number, rollout in enumerate(rollouts_of([episode])):
            ((fresh,),) = sampler.sample_turns([sampler.request(rollout.prompt_ids, episode.key, 0, number)], 1)
            assert fresh.response_ids == rollout.response_ids
            assert fresh.log_probs == pytest.approx(rollout.log_probs, abs=1e-4)


def test_turns_draw_from_streams_of_their_own_whatever_the_batch():
    model = make_model()
    whole, small = (rollouts_of(episodes_of(model, batch_size=size)) for size in (64, 3))
    assert [each.response_ids for each in whole] == [each.response_ids for each in small]
    sampler = make_sampler(model, SamplingConfig())
    assert len({sampler.request([1], (0, 0, 0), s, t).rng.random() for s in range(3) for t in range(3)}) == 9


@pytest.mark.parametrize("kind", ["block_causal", "block_causal_shifted", "causal_prefix", "bidirectional", "encoder"])
def test_a_later_message_changes_no_earlier_score_or_gradient(kind):
    model, seen = make_model(kind), []
    for second in ("31415", "9"):

        def respond(messages, second=second):
            return user("271" if len(messages) == 2 else second)

        (episode,) = episodes_of(model, respond, PROMPTS[2:3], 1)
        totals = make_scorer(model, SamplingConfig())(plans_for(model, [episode])).total()  # all turns in one pass
        seen.append((totals.detach(), gradient(totals[:2].sum(), model.backbone)))
    (first, first_gradient), (other, other_gradient) = seen
    torch.testing.assert_close(first[:2], other[:2], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(first_gradient, other_gradient, atol=1e-4, rtol=1e-4)
    assert abs(first[2] - other[2]) > 0.01


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("kind", ["block_causal_shifted", "block_causal_from_prompt_end", "bidirectional"])
def test_every_estimator_scores_turns_together_as_it_does_each_alone(kind, name):
    model = make_model(kind)
    plans = plans_for(model, episodes_of(model, prompts=PROMPTS[:2], max_new_tokens=6, threshold=0.9), name=name)
    scorer = make_scorer(model, SamplingConfig())
    with torch.no_grad():
        alone = torch.cat([scorer([plan]).log_probs for plan in plans])
        torch.testing.assert_close(scorer(plans).log_probs, alone, atol=1e-4, rtol=1e-4)


def turn_count(completions, **_):
    return [sum(len(message["content"]) for message in chat) ** 0.5 for chat in completions]


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_the_update_gives_each_turn_the_episodes_advantage_over_the_episodes_tokens(kind, tmp_path):
    plain = Plain(model := make_model(kind, block_size=2))
    before = torch.cat([each.detach().flatten() for each in model.backbone.parameters()])
    settings = {"extra": {"optim": "sgd"}, "learning_rate": 1.0, "max_grad_norm": 1e9, "estimator": "exact"}
    turns = {"respond": echo, "max_turns": 3}
    trainer = trainer_for(tmp_path, model, turn_count, sampling={"max_new_tokens": 4}, turns=turns, **settings)
    trainer.train()
    episodes = [episode for group in trainer._algorithm.batch.groups for episode in group]
    assert len({len(episode.turns) for episode in episodes}) > 1
    objective = 0
    for episode in episodes:
        rollouts = rollouts_of([episode])
        elbo = sum(plain.elbo(each.prompt_ids, each.response_ids, canvas=each.canvas_length) for each in rollouts)
        objective += episode.advantage * elbo / sum(len(each.response_ids) for each in rollouts)
    after = torch.cat([each.detach().flatten() for each in model.backbone.parameters()])
    torch.testing.assert_close(
        after - before, gradient(objective / len(episodes), plain.backbone), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("model", ["block_causal", "bidirectional"])
def test_one_turn_equals_a_run_without_turns(workshop, tmp_path, model):
    common = [f"model.name={workshop}/{model}", f"rewards=[{workshop}/rewards.py:ids]", "training.max_steps=2"]
    plain = train(workshop, tmp_path / "plain", *common)
    one = train(workshop, tmp_path / "one", *common, f"turns={{respond: '{workshop}/rewards.py:echo', max_turns: 1}}")
    torch.testing.assert_close(weights(one / "final"), weights(plain / "final"), atol=0, rtol=0)
    for theirs, ours in zip(metrics(plain), metrics(one), strict=True):
        assert theirs.items() <= ours.items()


def test_four_turns_cost_little_more_than_one_of_the_same_length():
    model, prompt, positions = make_model(), [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3] * 3], {}
    for turns, tokens in ((4, 31), (1, 4 * 31 + 3 * 6)):
        sample = partial(episodes_of, model, lambda _: user("271828"), prompt, 2, {"max_turns": turns})
        with counting_positions(model) as (sampled, _):
            episodes = sample(max_new_tokens=tokens, stop_at_eos=False)
        plans = plans_for(model, episodes)
        with counting_positions(model) as (scored, _):
            make_scorer(model, SamplingConfig())(plans)
        assert {len(episode.ids) for episode in episodes} == {142}
        assert sum(scored) <= count_positions(plans) <= 1.05 * sum(scored)  # a CPU also merges equal blocks
        positions[turns] = np.array([sum(sampled), count_positions(plans)])
    assert (positions[4] <= 1.1 * positions[1]).all()


def test_limits_end_an_episode_after_a_turn_of_the_model():
    model, more = make_model(), lambda _: user("27182")
    settings = {"max_new_tokens": 6, "stop_at_eos": False}
    for limit, lengths in ((13, [6, 2]), (11, [6]), (4, [4])):
        for episode in episodes_of(model, more, turns={"max_tokens": limit, "max_turns": None}, **settings):
            assert [len(rollout.completion_ids) for rollout in rollouts_of([episode])] == lengths
            assert len(episode.ids) <= limit
            assert [message["role"] for message in episode.messages][::2] == ["assistant"] * len(lengths)
            assert episode.messages[-1]["role"] == "assistant"
            assert episode.counts == {"max_turns_share": 0, "max_tokens_share": 1}
    means = summarise([episode.metrics() for episode in episodes_of(model, more, **settings)])
    assert (means["turns"], means["completion_length"], means["max_turns_share"]) == (3, 18, 1)
    model.backbone.config.max_position_embeddings = 26
    for episode in episodes_of(model, more, turns={"max_turns": 99}, **settings):
        assert 19 <= len(episode.reply.prompt_ids) + episode.reply.canvas_length <= 26
        assert episode.counts["max_tokens_share"] == 1


def test_a_turn_keeps_its_filler_and_the_next_prompt_drops_it():
    episodes = episodes_of(make_model(), lambda _: user("7"), count=4)
    ended = [(e.turns[0].rollout, e.turns[1].rollout) for e in episodes]
    filled = [(first, second) for first, second in ended if len(first.response_ids) > len(first.completion_ids)]
    assert any(first.completion_ids[-1] == STOP for first, _ in filled)
    assert all(second.prompt_ids == [*first.prompt_ids, *first.completion_ids, 7] for first, second in filled)


def test_a_demonstration_with_no_chat_template_is_laid_out_as_the_episode_that_it_records():
    model = make_model()
    source = episode_source(model, DataConfig(train="unused.csv"), Toolbox(TurnsConfig(respond=echo)))
    row = {
        "prompt": "31",
        "completion": [{"role": "assistant", "content": "4"}, *user("15"), {"role": "assistant", "content": "9"}],
    }
    responses = Targets(make_sampler(model, SamplingConfig()), source).responses(*source.examples([row]), "completion")
    assert [(each.prompt_length, each.tokens.tolist()) for each in responses] == [
        (2, [3, 1, 4, STOP]),
        (6, [3, 1, 4, STOP, 1, 5, 9, STOP]),
    ]


def raises(messages):
    raise KeyError("boom")


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (raises, r"turns.respond \(raises\) failed: KeyError: 'boom'"),
        (lambda messages, answer: None, "missing 1 required positional argument: 'answer'"),
        (lambda _: "Higher.", "it returned 'Higher.', where it must return None or messages"),
        (lambda _: [{"content": "no role"}], "a chat is a list of"),
        (lambda messages: messages, "only the model writes those"),
        (lambda _: time.sleep(1), r"in 0.2 s \(turns.timeout\)"),
    ],
)
def test_a_respond_that_breaks_is_named_with_its_row(respond, cause):
    with pytest.raises(UserError, match=rf"{cause}.*The row: {{'prompt': \[3, 1\]}}"):
        episodes_of(make_model(), respond, PROMPTS[:1], turns={"timeout": 0.2})


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_run_whose_respond_breaks_is_saved_and_resumes_as_if_it_had_not(workshop, tmp_path, monkeypatch, ahead):
    settings = [f"turns={{respond: '{workshop}/rewards.py:echo', max_turns: 3}}", "data.eval=null"]
    settings += [f"rewards=[{workshop}/rewards.py:said]", "training.max_steps=7", f"training.batches_ahead={ahead}"]
    unbroken = train(workshop, tmp_path / "unbroken", *settings)
    late = next(sample["prompt"] for sample in lines(unbroken / "samples.jsonl") if sample["step"] == 5)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"boom.*'{late}'.*Saved .*checkpoint-"):
        patch.setenv("BROKEN_ROW", late)
        train(workshop, tmp_path / "run", *settings, "training.save_steps=99")
    train(workshop, tmp_path / "run", *settings, "training.max_steps=5", resume=True)  # inside a batch
    assert_same_run(train(workshop, tmp_path / "run", *settings, resume=True), unbroken)


def test_the_commands_follow(cli, workshop, tmp_path):
    recipe, reward = workshop / "recipe.yaml", f"{workshop}/rewards.py:said"
    settings = [f"turns={{respond: '{workshop}/rewards.py:echo', max_turns: 3}}", f"rewards=[{reward}]"]
    (report,) = cli("eval", recipe, *settings, "eval.samples=2", "--output-dir", tmp_path, "--json")
    saved = lines(tmp_path / "base-1.jsonl")
    assert report["turns"] == np.mean([(len(line["completion"]) + 1) / 2 for line in saved]) > 1
    scored = cli("score", report["generations"], "--reward", reward, "--json")
    assert [line["reward"] for line in scored[: len(saved)]] == [line["reward"] for line in saved]

    (drawn,) = cli("generate", recipe, *settings, "-p", "31415", "--json")
    assert len(drawn["turns"]) == (len(drawn["completion"]) + 1) / 2 > 1
    shown = cli("generate", recipe, *settings, "-p", "31415")
    assert shown.splitlines() == [f"{message['role']}: {message['content']}" for message in drawn["completion"]]
    assert "turns=null" in cli("variance", recipe, *settings, code=1)


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_the_dry_run_counts_the_work_of_a_run_whose_episodes_reach_their_limits(cli, workshop, tmp_path, kind):
    (tmp_path / "more.py").write_text("def more(messages): return [{'role': 'user', 'content': '27182'}]")
    (tmp_path / "rows.csv").write_text("prompt\n3141592\n2718281\n1414213\n")
    settings = [f"model.name={workshop}/{kind}", f"data={{train: {tmp_path}/rows.csv}}", "sampling.stop_at_eos=false"]
    settings += [f"turns={{respond: '{tmp_path}/more.py:more', max_turns: 3, max_tokens: 44}}"]
    settings += [f"rewards=[{workshop}/rewards.py:dice]", "objective={group_size: 3}", "training.max_steps=1"]
    (sized,) = cli("train", workshop / "recipe.yaml", *settings, "--dry-run", "--json")
    (line,) = lines(train(workshop, tmp_path / "run", *settings) / "metrics.jsonl")
    seconds = sum(line[f"seconds/{phase}"] for phase in ("rollout", "reward", "update"))
    assert line["flops_per_second"] * seconds == pytest.approx(sized["flops"]["step"], rel=0.1)
