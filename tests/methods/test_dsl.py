import math
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare, entropy, kstest, loguniform, norm

from oracles import MASK, PROMPTS, VOCAB, Plain, make_model
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.trajectory import trajectory
from rl_dlm.methods.dsl import converter as converter_module
from rl_dlm.methods.dsl import sampler as sampler_module
from rl_dlm.methods.dsl.channel import noised, snr_grid, training_snrs
from rl_dlm.methods.dsl.converter import Converter
from rl_dlm.methods.dsl.sampler import euler, grid_of, heun, mean_code
from rl_dlm.methods.dsl.scorer import PathScorer
from rl_dlm.models.checkpoints.export import export_model
from runs import assert_same_run, metrics, train

EULER = "sampling={max_new_tokens: 10, sde: {solver: euler, passes: 4}}"


def adapted(kind="bidirectional", tied=False):
    model = make_model(kind)
    model.set_extra_weights(Converter.new(model, code_width=24, beta=1.0, tied=tied, seed=0))
    return model


def gaussian(*shape, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return lambda: torch.randn(*shape, generator=rng, dtype=torch.float64)


@pytest.mark.parametrize("tied", [False, True])
def test_the_converter_goes_from_half_a_mask_to_the_true_embedding(tied, monkeypatch):
    model = adapted(tied=tied)
    converter, table = model.extra_weights, model.backbone.get_input_embeddings().weight
    torch.testing.assert_close(converter.codes.norm(dim=1), torch.ones(VOCAB))
    torch.testing.assert_close(converter(torch.zeros(1, 24), model)[0], (table[MASK] + table.mean(0)) / 2)
    torch.testing.assert_close(converter(1e3 * converter.codes, model), table)
    z = 3 * gaussian(9, 24)().float()
    whole = converter(z, model)
    monkeypatch.setattr(converter_module, "LOGITS_PER_CALL", VOCAB)
    torch.testing.assert_close(converter(z, model), whole)


@pytest.mark.parametrize("snr", [0.1, 2.0, 20.0])
def test_token_slots_are_the_bayes_posterior(snr):
    converter = adapted().extra_weights
    codes = converter.codes.numpy()
    z = noised(codes[:1], np.array([snr]), np.random.default_rng(0))
    likelihoods = torch.tensor(norm.logpdf(z, snr * codes, snr**0.5).sum(1), dtype=torch.float32)
    weights = converter.slot_weights(torch.from_numpy(z))[0, :-1]
    torch.testing.assert_close(weights / weights.sum(), likelihoods.softmax(0), atol=1e-5, rtol=1e-3)


def test_a_prior_by_frequency_gives_its_own_bayes_posterior_and_lower_snrs():
    converter = Converter.new(make_model("bidirectional"), 24, 1.0, False, 0, text=torch.tensor([0, 0, 0, 1]))
    prior = 0.95 * np.array([0.75, 0.25] + [0] * (VOCAB - 2)) + 0.05 / VOCAB
    codes = converter.codes.numpy()
    z = noised(codes[1:2], np.array([2.0]), np.random.default_rng(0))
    joint = prior * norm.pdf(z, 2 * codes, 2**0.5).prod(1)
    noisy, blank = converter.slot_weights(torch.from_numpy(np.concatenate([z, 0 * z]))).detach().numpy()
    assert noisy[:-1] / noisy[:-1].sum() == pytest.approx(joint / joint.sum(), rel=1e-3)
    assert blank == pytest.approx([*prior / 2, 0.5], rel=1e-4)
    assert converter.snr_scale == pytest.approx(entropy(prior) / 11.75)


def test_a_text_with_one_snr_draws_it_log_uniformly():
    rng = np.random.default_rng(0)
    draws = np.array([training_snrs(5, rng, per_text=True) for _ in range(2000)])
    shared = draws[np.ptp(draws, axis=1) == 0, 0]
    assert len(shared) == pytest.approx(1800, abs=45)
    assert kstest(shared, loguniform(2, 74).cdf).pvalue > 0.01


def test_the_channel_and_the_snr_draw_have_their_stated_moments():
    rng = np.random.default_rng(0)
    z = noised(np.tile([0.6, 0.8], (40_000, 1)), np.full(40_000, 5.0), rng)
    assert (*z.mean(0), *z.var(0)) == pytest.approx((3, 4, 5, 5), rel=0.02)
    draws = np.array([training_snrs(40, rng) for _ in range(4000)])
    binary = ((draws < 1) | (draws >= 80)).all(1)
    assert binary.mean() == pytest.approx(0.1, abs=0.015)
    assert (np.median(draws[~binary]), draws[~binary].max()) == pytest.approx((5.42, 40), rel=0.01)


def test_the_grid_rises_and_matches_the_papers():
    assert snr_grid(4) == pytest.approx([0.01, 7, 15.4, 33.7, 74], rel=3e-3)
    for steps in range(2, 130):
        assert len(snr_grid(steps)) == steps + 1 and (np.diff(snr_grid(steps)) > 0).all()


def test_a_constant_denoiser_moves_both_samplers_in_a_straight_line():
    start, code, grid = gaussian(3)(), gaussian(3, seed=1)(), [0.2, 0.3, 5.0, 9.0]
    torch.testing.assert_close(euler(lambda _: code, start, grid, 0, gaussian(3))[-1], start + 8.8 * code)
    torch.testing.assert_close(heun(lambda _: code, start, grid, 0, gaussian(3)), start + 8.8 * code)


def test_heun_in_z_equals_the_papers_steps_in_y():
    y, grid, eta, noise = gaussian(5, seed=2)(), snr_grid(4), 0.3, gaussian(5)
    z = heun(torch.tanh, grid[0] * y, grid, eta, gaussian(5))
    for g, following in pairwise(grid):
        step = following - g
        w = step**0.5 * noise()
        slope = (torch.tanh(g * y) - y) / g
        guess = y + slope * step + eta / g * w
        y = (
            y
            + (slope + (torch.tanh(following * guess) - guess) / following) * step / 2
            + eta * (1 / g + 1 / following) * w / 2
        )
    torch.testing.assert_close(z, grid[-1] * y)


def test_fine_euler_with_an_exact_denoiser_reproduces_a_known_distribution():
    codes = torch.nn.functional.normalize(gaussian(3, 4)())
    texts, chances = torch.tensor([[0, 0], [1, 2], [2, 1], [0, 1]]), torch.tensor([0.5, 0.25, 0.15, 0.1])

    def posterior(z):
        return (torch.einsum("bld,tld->bt", z, codes[texts]) + chances.log()).softmax(-1)

    grid = np.geomspace(0.01, 100, 400)
    path = euler(
        lambda z: torch.einsum("bt,tld->bld", posterior(z), codes[texts]),
        torch.zeros(3000, 2, 4).double(),
        grid,
        1,
        gaussian(3000, 2, 4),
    )
    counts = Counter(posterior(path[-1]).argmax(1).tolist())
    assert chisquare([counts[i] for i in range(4)], [1500, 750, 450, 300]).pvalue > 0.01


@pytest.mark.parametrize(("solver", "exact"), [("ancestral", True), ("euler", False)])
def test_only_ancestral_steps_sample_one_token_exactly_on_a_coarse_grid(monkeypatch, solver, exact):
    model, chances = adapted(), torch.tensor([0.6, 0.25, 0.1, 0.05])
    codes, prior = model.extra_weights.codes, torch.cat([chances, torch.zeros(VOCAB - 4)])
    monkeypatch.setattr(sampler_module, "soft_states", lambda model, prompts, z, sharpness: torch.cat(z))
    monkeypatch.setattr(model, "token_logits", lambda z: z @ codes.T + prior.log())
    config = SamplingConfig(max_new_tokens=1, batch_size=6000, sde={"solver": solver, "passes": 3})
    counts = np.bincount([rollout.response_ids[0] for rollout in generate(model, [[0]], config, samples=6000)])
    assert (chisquare(counts, [3600, 1500, 600, 300]).pvalue > 0.01) == exact


def test_the_denoiser_averages_the_likeliest_codes():
    logits, codes = torch.tensor([[0.5, 0.1, 0.4]]).log(), torch.eye(3)
    torch.testing.assert_close(mean_code(logits, codes, 2), torch.tensor([[5 / 9, 0, 4 / 9]]))
    torch.testing.assert_close(mean_code(logits, codes, 3), logits.exp())


@pytest.mark.parametrize("kind", ["bidirectional", "encoder"])
@pytest.mark.parametrize("solver", ["heun", "euler", "ancestral"])
def test_passes_are_real_and_a_row_does_not_depend_on_its_batch(kind, solver):
    model, config = adapted(kind), SamplingConfig(max_new_tokens=6, sde={"solver": solver, "passes": 7})
    with counting_positions(model) as (body, _):
        together = generate(model, PROMPTS, config)
    assert len(body) == together[0].passes == 7
    alone = generate(model, PROMPTS, config.model_copy(update={"batch_size": 1}))
    assert [(r.prompt_ids, r.response_ids) for r in alone] == [
        (p, r.response_ids) for p, r in zip(PROMPTS, together, strict=True)
    ]


@pytest.mark.parametrize("kind", ["bidirectional", "bidirectional_shifted"])
def test_an_euler_rollouts_score_is_its_gaussian_steps_and_its_tokens(kind):
    model = adapted(kind)
    config = SamplingConfig(max_new_tokens=5, temperature=0.7, sde={"solver": "euler", "passes": 4, "eta": 0.8})
    rollouts, plain, converter = generate(model, PROMPTS[:3], config), Plain(model), model.extra_weights
    responses = [Response.from_rollout(model.spec, rollout) for rollout in rollouts]
    scores = PathScorer(model, 0.7, 30, section=config.sde)([Plan(r, trajectory(r, None)) for r in responses])
    whitened = []
    for rollout, score in zip(rollouts, scores.total().detach(), strict=True):
        expected, path = sum(rollout.log_probs), torch.from_numpy(rollout.path)
        for z, following, gain in zip(path, path[1:], np.diff(grid_of(config.sde, converter)), strict=False):
            inputs = torch.cat([model.embed(torch.tensor(rollout.prompt_ids)), converter(z, model, 2.0)])[None]
            logits = plain.backbone(inputs_embeds=inputs, attention_mask=torch.zeros(1, 1, 1, inputs.shape[1])).logits[
                0
            ]
            logits = logits.roll(int(model.spec.logit_shift), 0)[-5:].index_fill(1, torch.tensor([MASK]), -torch.inf)
            mean = (z + gain * logits.softmax(-1) @ converter.codes).detach()
            expected += norm.logpdf(following, mean, 0.8 * gain**0.5).sum()
            whitened.append((following - mean) / (0.8 * gain**0.5))
        assert float(score) == pytest.approx(expected, abs=0.01)
    assert float(torch.cat(whitened).std()) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("lora", ["lora.r=2", "lora=null"])
def test_adapting_saving_resuming_exporting_and_rl(workshop, tmp_path, lora):
    settings = [f"model.name={workshop}/bidirectional", lora, "objective={name: dsl, new_learning_rate: 0.05}", EULER]
    run = train(workshop, tmp_path / "dsl", *settings, verb="sft")
    first, last = (Converter.of(load_model(run / name)) for name in ("checkpoint-1", "final"))
    assert torch.equal(first.codes, last.codes) and not torch.equal(first.mixture, last.mixture)
    assert abs(float(first.beta) - 1) == pytest.approx(0.05, rel=1e-3)  # Adam's first step is its learning rate
    assert metrics(run)[-1]["eval/loss"] < metrics(run)[0]["eval/loss"]

    broken = shutil.copytree(run, tmp_path / "broken", ignore=shutil.ignore_patterns("final", "checkpoint-[34]"))
    assert_same_run(train(workshop, broken, *settings, verb="sft", resume=True), run)
    export_model(str(run / "final"), tmp_path / "merged")
    torch.testing.assert_close(
        Converter.of(load_model(tmp_path / "merged")).state_dict(), last.state_dict(), atol=0, rtol=0
    )

    settings = [f"model.name={run}/final", lora, EULER, "estimator=trajectory"]
    rl = train(workshop, tmp_path / "rl", *settings)
    assert metrics(rl)[1]["kl"] < 1e-6 < metrics(rl)[2]["kl"]
    broken = shutil.copytree(rl, tmp_path / "broken-rl", ignore=shutil.ignore_patterns("final", "checkpoint-[234]"))
    assert_same_run(train(workshop, broken, *settings, resume=True), rl)
    discrete = train(workshop, tmp_path / "discrete", f"model.name={run}/final", lora, "training.max_steps=1")
    assert torch.equal(Converter.of(load_model(discrete / "final")).mixture, last.mixture)


def test_a_prior_by_frequency_is_counted_on_the_training_text_and_stays_with_the_model(workshop, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1", "completion": "7777777733"}')
    objective = "objective={name: dsl, token_prior: frequency, snr_per: text, new_learning_rate: 1e-9}"
    settings = [f"data={{train: {tmp_path}/rows.jsonl}}", "rewards=[]", "training.prompts_per_step=1", EULER]
    run = train(workshop, tmp_path / "a", f"model.name={workshop}/bidirectional", objective, *settings, verb="sft")
    converter, prior = Converter.of(load_model(run / "final")), np.full(VOCAB, 0.05 / VOCAB)
    prior[[7, 3]] += 0.95 * np.array([0.8, 0.2])
    assert converter.logit_bias[:-1].softmax(0).tolist() == pytest.approx(prior, rel=1e-3)
    assert converter.snr_scale == pytest.approx(entropy(prior) / 11.75)
    with pytest.raises(UserError, match=r"made with objective\.token_prior=frequency"):
        train(workshop, tmp_path / "b", f"model.name={run}/final", "objective=dsl", *settings, verb="sft")


def test_the_authors_tensor_names_load(shared, tmp_path):
    folder = shutil.copytree(shared / "checkpoints/llada", tmp_path / "llada", copy_function=shutil.copyfile)
    size, width = load_model(folder).backbone.get_input_embeddings().weight.shape
    codes = torch.nn.functional.normalize(gaussian(size, 10)().float())
    shapes = {
        "logit_bias": (size + 1,),
        "backbone_embedding.weight": (width, size + 1),
        "backbone_embedding.bias": (width,),
    }
    shapes |= {
        "beta": (),
        "residual_proj.weight": (width, 10),
        "residual_proj.bias": (width,),
        "embed.weight": (size, 10),
    }
    extra = {name: gaussian(shape, seed=seed)().float() for seed, (name, shape) in enumerate(shapes.items())}
    file = sorted(folder.glob("model*.safetensors"))[0]
    added = {f"converter.{name}": tensor for name, tensor in extra.items()}
    save_file(load_file(file) | added | {"noise_embed.weight": codes, "log_snr_max": torch.tensor(math.log(100))}, file)

    model, z = load_model(folder), gaussian(3, 10)().float()
    q = (torch.cat([extra["beta"] * z @ codes.T, torch.zeros(3, 1)], dim=1) + extra["logit_bias"]).softmax(-1)
    u = torch.nn.functional.normalize(q[:, :-1] @ codes)
    expected = q @ extra["backbone_embedding.weight"].T + extra["backbone_embedding.bias"] + extra["residual_proj.bias"]
    expected += (z - (z * u).sum(1, keepdim=True) * u) @ extra["residual_proj.weight"].T
    torch.testing.assert_close(Converter.of(model)(z, model), expected)


@pytest.mark.parametrize(
    ("verb", "overrides", "message"),
    [
        ("train", ["sampling={sde: {}}", "estimator=trajectory"], "Heun rollouts have no step density"),
        ("train", ["sampling={sde: {solver: ancestral}}", "estimator=trajectory"], "Ancestral rollouts have no step"),
        ("train", ["sampling={sde: {solver: ancestral, support: 8}}"], "remove `support`"),
        ("train", [EULER], "set estimator=trajectory"),
        ("train", [EULER, "estimator=trajectory"], "no DSL converter"),
        ("train", ["objective=dsl"], "is for `rl-dlm sft`"),
        ("train", ["sampling.sde.passes=9"], "no use for `steps_per_block`"),
        ("sft", ["objective=dsl", "estimator=random_block"], "draws its own noise"),
        ("sft", ["objective={name: dsl, tide: true}"], "Did you mean 'tied'"),
        ("sft", ["objective=multi_tf"], "needs a block-causal model"),
    ],
)
def test_refusals(workshop, tmp_path, verb, overrides, message):
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path, f"model.name={workshop}/bidirectional", *overrides, verb=verb)
