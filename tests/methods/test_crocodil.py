import shutil

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel, RobertaConfig, RobertaForMaskedLM

from oracles import MASK, PROMPTS, make_model
from rl_dlm import SamplingConfig, decode_latents, encode_latents, generate, load_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.scorer import make_scorer
from rl_dlm.estimators.trajectory import trajectory
from rl_dlm.methods.crocodil import sampler
from rl_dlm.methods.crocodil.config import AutoencoderConfig, PriorConfig
from rl_dlm.methods.crocodil.guide import Guide
from rl_dlm.methods.crocodil.objectives import AutoencoderObjective
from rl_dlm.methods.crocodil.prior import Prior, schedule, solve
from rl_dlm.methods.crocodil.scorer import guided_states
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.tiny import tiny_tokenizer
from rl_dlm.rollout.sampler import make_sampler
from runs import assert_same_run, metrics, train

SMALL = {"registers": 4, "latent_width": 8, "encoder_width": 16, "encoder_layers": 1}
IDS = torch.tensor([PROMPTS[4]])


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def saved_encoder(folder):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=20, **shape)).save_pretrained(folder)
    tiny_tokenizer([" "]).save_pretrained(folder)
    return str(folder)


def guided(kind="bidirectional", spans=False):
    model = make_model(kind)
    model.set_extra_weights(guide := Guide.new(model, AutoencoderConfig(**SMALL, spans=spans), seed=0))
    if spans:  # as if trained
        guide.from_latent.data = normal(*guide.from_latent.shape)
    guide.add_prior(PriorConfig(width=16), normal(9, 4, 8), seed=0)
    guide.prior.last.weight.data = normal(32, 16)
    return model


def sampling(**latent):
    return SamplingConfig(
        max_new_tokens=8,
        block_size=8,
        steps_per_block=4,
        order="random",
        stop_at_eos=False,
        latent={"prior_steps": 3, **latent},
    )


@pytest.mark.parametrize("kind", ["bidirectional", "encoder"])
def test_hiding_registers_equals_removing_them_and_none_is_the_bare_backbone(kind):
    model, latent = guided(kind), normal(4, 8)
    prefixes = [model.extra_weights.prefix(latent[:kept]) for kept in (0, 2, 4)]
    together = guided_states(model, IDS.repeat(3, 1), np.full(3, 9), prefixes)
    for states, prefix in zip(together, prefixes, strict=True):
        torch.testing.assert_close(states, guided_states(model, IDS, np.array([9]), [prefix])[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(together[0], model.padded_states(IDS)[0], atol=1e-4, rtol=0)
    assert not torch.allclose(together[1], together[2], atol=1e-2)


def test_a_spans_register_is_added_to_its_own_inputs_and_to_no_others():
    model, lengths = guided(spans=True), np.array([9, 6, 9])
    prefixes = [model.extra_weights.prefix(normal(4, 8)[:kept]) for kept in (4, 2, 0)]
    owners = [[0, 0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 1, None, None, None], [None] * 9]
    together = guided_states(model, IDS.repeat(3, 1), lengths, prefixes)
    for states, prefix, registers in zip(together, prefixes, owners, strict=True):
        inputs = model.embed(IDS[:, : len(registers)]).detach()
        for position, register in enumerate(registers):
            inputs[0, position] += 0 if register is None else prefix[-1 - register]
        torch.testing.assert_close(states[: len(registers)], model.embedded_states(inputs, None)[0], atol=1e-4, rtol=0)


def test_new_spans_leave_the_demasker_as_it_was_and_cost_no_positions():
    model = make_model("bidirectional")
    model.set_extra_weights(Guide.new(model, AutoencoderConfig(**SMALL, spans=True), seed=0))
    config = SamplingConfig(max_new_tokens=8, block_size=8, steps_per_block=4, temperature=0)
    (bare,), (led,) = generate(model, ["12"], config), decode_latents(model, normal(1, 4, 8), config, ["12"])
    assert led.log_probs == pytest.approx(bare.log_probs, abs=1e-4) and led.extra_passes == 0


@pytest.mark.parametrize("pretrained", [False, True])
def test_without_attention_a_token_moves_only_the_register_of_its_span(tmp_path, pretrained):
    model, settings = make_model("bidirectional"), {"registers": 4, "latent_width": 8, "spans": True}
    config = AutoencoderConfig(encoder=saved_encoder(tmp_path) if pretrained else None, **settings)
    encoder = Guide.new(model, config, seed=0).encoder
    encoder.body.encoder.layer = torch.nn.ModuleList()
    # A pretrained encoder reads a mask as two tokens here, so its positions are not the demasker's.
    text = [MASK, 1, 2, MASK, 4, 5, 6, 7]
    for position in (1, 2, 4, 5, 6, 7):
        before, after = encoder(model, [text, [*text[:position], 9, *text[position + 1 :]]])
        assert ((before - after).abs().amax(1) > 1e-4).nonzero().flatten().tolist() == [position // 2]


def test_a_prior_that_would_leave_spans_unguided_is_refused():
    with pytest.raises(UserError, match=r"Remove objective\.registers"):
        guided(spans=True).extra_weights.add_prior(PriorConfig(registers=2), normal(9, 4, 8), seed=0)


def test_a_guide_that_was_stored_without_the_key_has_no_spans():
    model = guided()
    settings = {key: value for key, value in model.extra_weights.settings.items() if key != "spans"}
    assert Guide(settings, model).settings == model.extra_weights.settings


def test_robertas_positions_start_where_its_own_do():
    config = RobertaConfig(
        vocab_size=13, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    stock = RobertaForMaskedLM(config).eval()
    torch.testing.assert_close(DiffusionLM(stock, None, make_model("encoder").spec).logits(IDS), stock(IDS).logits)


@pytest.mark.parametrize("spans", [False, True])
def test_a_latent_depends_on_neither_padding_nor_other_rows(spans):
    model = guided(spans=spans)
    together = model.extra_weights.encoder(model, PROMPTS)
    torch.testing.assert_close(together, torch.cat([model.extra_weights.encoder(model, [ids]) for ids in PROMPTS]))
    torch.testing.assert_close(together.var(2, correction=0), torch.ones(5, 4), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("spans", "shares"), [(False, [0.1, 0.3, 0.3, 0, 0.3]), (True, [0.1, 0, 0, 0, 0.9])])
def test_training_noise_leaves_the_set_cosine_and_drops_trailing_registers(spans, shares):
    objective = AutoencoderObjective(make_model("bidirectional"), AutoencoderConfig(**SMALL, spans=spans))
    latent, rng = normal(4, 2000), np.random.default_rng(0)
    draws = [objective.noised(latent, rng) for _ in range(600)]
    assert np.bincount([len(draw) for draw in draws]) / 600 == pytest.approx(shares, abs=0.05)
    cosines = np.array([float(torch.cosine_similarity(draw[0], latent[0], dim=0)) for draw in draws if len(draw)])
    assert (np.mean(cosines > 0.999), cosines[cosines < 0.999].mean()) == pytest.approx((0.1, 0.8), abs=0.03)


def test_the_priors_target_is_the_velocity_that_recovers_latent_and_noise():
    prior, latent, noise, levels = (
        Prior(4, 8, 16, 2),
        normal(3, 4, 8),
        normal(3, 4, 8, seed=1),
        torch.tensor([10, 500, 990]),
    )
    a = schedule().alphas_cumprod[levels].sqrt()[:, None, None]
    b = (1 - a**2).sqrt()
    assert a.flatten() == pytest.approx(torch.cos(torch.pi * levels / 2000), abs=0.01)
    # The velocity for which a z_s - b v is the latent; b z_s + a v is then the noise.
    prior.forward = lambda noisy, *_: (a * noisy - latent) / b
    assert prior.errors(latent, None, noise, levels).max() < 1e-6


def test_an_exact_denoiser_for_a_mixture_reproduces_its_weights():
    means, weights, alphas = torch.tensor([-2.0, 0.5, 3.0]), torch.tensor([0.2, 0.5, 0.3]), schedule().alphas_cumprod

    def velocity(noisy, levels):
        a = alphas[int(levels[0])].sqrt()
        clean = (weights.log() - (noisy[:, None] - a * means) ** 2 / (2 - 2 * a**2)).softmax(-1) @ means
        return (a * noisy - clean) / (1 - a**2).sqrt()

    samples = solve(velocity, normal(6000), 100)
    assert ((samples[:, None] - means).abs() < 0.05).float().mean(0) == pytest.approx(weights, abs=0.025)


def test_one_step_from_exact_marginals_is_valid_half_the_time_and_always_with_an_ideal_latent(monkeypatch):
    model = guided()
    monkeypatch.setattr(model.extra_weights, "prefix", lambda latents: latents)

    def exact(model, ids, lengths, prefixes):
        """For the data {00, 11}: the logit of 1 against 0 follows the latent, if there is one."""
        return torch.stack([100 * prefix[:1, 0].sum().sign().expand(ids.shape[1], 1) for prefix in prefixes])

    monkeypatch.setattr(sampler, "guided_states", exact)
    monkeypatch.setattr(model, "token_logits", lambda states, **_: torch.cat([0 * states, states], dim=1))
    config, latents = (
        SamplingConfig(max_new_tokens=2, block_size=2, steps_per_block=1, batch_size=600),
        normal(600, 4, 8),
    )
    shares = [
        np.mean([r.text in ("00", "11") for r in decode_latents(model, z, config)]) for z in (latents[:, :0], latents)
    ]
    assert shares == [pytest.approx(0.5, abs=0.06), 1]


def test_a_refresh_keeps_revealed_tokens_and_the_cost_counts_every_call():
    model, calls = guided(), {"prior": [], "encoder": []}
    plain = generate(model, PROMPTS, sampling(), samples=2)
    model.extra_weights.prior.register_forward_hook(lambda *_: calls["prior"].append(1))
    model.extra_weights.encoder.register_forward_hook(lambda *_: calls["encoder"].append(1))
    with counting_positions(model) as (body, _):
        refreshed = generate(model, PROMPTS, sampling(refresh_after=[2]), samples=2)
    assert (len(body), len(calls["prior"]), len(calls["encoder"])) == (refreshed[0].passes, 6, 2) == (4, 6, 2)
    for before, after in zip(plain, refreshed, strict=True):
        early = np.array(before.reveal_steps) < 2
        assert np.array_equal(np.array(before.response_ids)[early], np.array(after.response_ids)[early])
        assert MASK not in after.response_ids and not np.allclose(before.prefix, after.prefix)
        registers = 4 * 4 / (len(after.prompt_ids) + 8)
        assert after.extra_passes - registers == pytest.approx(2 * (before.extra_passes - registers)) != 0
    calls["encoder"].clear()
    generate(model, [""], sampling())
    assert not calls["encoder"]


@pytest.mark.parametrize("spans", [False, True])
def test_a_group_shares_its_latent_and_is_scored_under_it(spans):
    model = guided(spans=spans)
    rollouts = make_sampler(model, sampling(), grouped=True).sample(PROMPTS[:2], [(0, 1, 0), (0, 1, 1)], 2)
    assert np.allclose(rollouts[0].prefix, rollouts[1].prefix) and not np.allclose(
        rollouts[1].prefix, rollouts[2].prefix
    )
    assert not np.allclose(*(rollout.prefix for rollout in generate(model, PROMPTS[:1], sampling(), samples=2)))
    responses = [Response.from_rollout(model.spec, rollout) for rollout in rollouts]
    totals = make_scorer(model, sampling())(
        [Plan(response, trajectory(response, None)) for response in responses]
    ).total()
    assert totals.tolist() == pytest.approx([sum(rollout.log_probs) for rollout in rollouts], abs=1e-3)


@pytest.mark.parametrize("spans", [False, True])
def test_both_stages_then_rl_in_one_folder_each(workshop, tmp_path, spans):
    encoder = saved_encoder(tmp_path / "encoder")
    stage_1 = f"objective={{name: autoencoder, encoder: {encoder}, registers: 4, latent_width: 8, spans: {spans}}}"
    one = train(workshop, tmp_path / "one", f"model.name={workshop}/bidirectional", stage_1, verb="sft")
    assert {"eval/loss_right_latent", "eval/loss_other_latent"} < metrics(one)[0].keys()
    shutil.rmtree(encoder)
    first, last = (Guide.of(load_model(one / name)) for name in ("checkpoint-1", "final"))
    assert first.encoder_digest() != last.encoder_digest()
    with pytest.raises(UserError, match="has no latent prior"):
        generate(load_model(one / "final"), [""], sampling())

    latent = "sampling.latent.prior_steps=2"
    settings = [
        f"model.name={one}/final",
        "lora=null",
        f"objective={{name: latent_prior, width: 8, registers: {4 if spans else 2}}}",
        latent,
    ]
    two = train(workshop, tmp_path / "two", *settings, verb="sft")
    before, after = load_model(one / "final"), load_model(two / "final")
    assert torch.equal(before.logits(IDS), after.logits(IDS))
    assert torch.equal(
        *(encode_latents(model, ["31", "415"], SamplingConfig(max_new_tokens=10)) for model in (before, after))
    )
    assert Guide.of(after).prior.last.weight.abs().sum() > 0
    broken = shutil.copytree(two, tmp_path / "broken", ignore=shutil.ignore_patterns("final", "checkpoint-[34]"))
    assert_same_run(train(workshop, broken, *settings, verb="sft", resume=True), two)

    rl = train(workshop, tmp_path / "rl", f"model.name={two}/final", latent)
    broken = shutil.copytree(rl, tmp_path / "broken-rl", ignore=shutil.ignore_patterns("final", "checkpoint-[234]"))
    assert_same_run(train(workshop, broken, f"model.name={two}/final", latent, resume=True), rl)
    assert generate(load_model(rl / "final"), [""], sampling())[0].prefix.shape == (4 if spans else 2, 32)
    with pytest.raises(UserError, match="own tokens"):
        train(workshop, tmp_path / "no", f"model.name={two}/final", "sampling.latent.refresh_after=[1]")

    again = train(workshop, tmp_path / "again", f"model.name={two}/final", stage_1, "training.max_steps=1", verb="sft")
    with pytest.raises(UserError, match="trained for another encoder"):
        generate(load_model(again / "final"), [""], sampling())


@pytest.mark.parametrize(("setting", "encoder_rate"), [("", 1e-5), (", encoder_learning_rate: 3e-3", 3e-3)])
def test_a_pretrained_encoder_has_its_own_learning_rate(workshop, tmp_path, setting, encoder_rate):
    config = AutoencoderConfig(encoder=saved_encoder(tmp_path))
    objective = f"objective={{name: autoencoder, encoder: {tmp_path}, new_learning_rate: 0.05{setting}}}"
    run = train(
        workshop, tmp_path / "run", f"model.name={workshop}/bidirectional", objective, "training.seed=0", verb="sft"
    )
    before, after = (
        Guide.new(load_model(workshop / "bidirectional"), config, 0),
        Guide.of(load_model(run / "checkpoint-1")),
    )
    # Adam's first step is its learning rate.
    for name, rate in (("slots", 0.05), ("encoder.to_latent.weight", encoder_rate)):
        moved = after.get_parameter(name) - before.get_parameter(name).detach()
        assert float(moved.abs().max()) == pytest.approx(rate, rel=0.02)
