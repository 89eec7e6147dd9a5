"""DiffusionGemma, against transformers' own class and against enumeration."""

import copy
from itertools import product
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import DiffusionGemmaForBlockDiffusion
from transformers.models.diffusion_gemma.generation_diffusion_gemma import (
    DiffusionGemmaGenerationConfig,
    EntropyBoundSampler,
    EntropyBoundSamplerConfig,
)

from layouts import END_OF_TEXT_ID, VOCAB, write_diffusion_gemma
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate, load_model
from rl_dlm.analysis.variance.lab import run_lab
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer, make_scorer
from rl_dlm.methods.uniform.config import DenoisingConfig
from rl_dlm.methods.uniform.objectives import DenoisingObjective
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.randomness import generator
from rl_dlm.recipe.load import load_recipe
from rl_dlm.rollout.sampler import Request, make_sampler
from runs import metrics, train, trainer_for

# The window is 6 and a canvas 4, so the longer prompts and all later canvases are past the window.
PROMPTS = [[5], [7, 8, 9], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]]
IDS = torch.randint(VOCAB, (2, 16), generator=torch.Generator().manual_seed(0))
TRAJECTORY = EstimatorConfig(name="trajectory")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return SimpleNamespace(stock=write_diffusion_gemma(folder), folder=folder, model=load_model(folder))


def stock_logits(stock, prefix, canvas, previous=None):
    ids = {"input_ids": torch.tensor([list(prefix)]), "decoder_input_ids": torch.tensor([list(canvas)])}
    return stock(**ids, self_conditioning_logits=None if previous is None else previous[None]).logits[0]


def assert_same_logits(model, stock):
    for ids, ours in zip(IDS.tolist(), model.logits(IDS), strict=True):
        theirs = torch.cat([stock_logits(stock, ids[:start], ids[start : start + 4]) for start in (4, 8, 12)])
        assert_close(ours[4:], theirs, atol=1e-4, rtol=0)


def test_logits_are_those_of_transformers_class_also_past_the_window(gemma):
    assert_same_logits(gemma.model, gemma.stock)
    spec = gemma.model.spec
    assert (spec.attention, spec.block_size, spec.mask_id, spec.noise_tokens) == ("causal_prefix", 4, None, VOCAB)


@pytest.mark.parametrize(
    "rule",
    [
        {"max_denoising_steps": 4},  # self-conditioning on random weights triples a rounding error with each step
        {"entropy_bound": 5.0, "max_denoising_steps": 5},
        {"t_min": 0.05, "t_max": 0.4, "confidence_threshold": 1.0, "stability_threshold": 0},
        {"t_min": 0.01, "t_max": 0.02, "confidence_threshold": 1.0, "entropy_bound": 99.0},
    ],
)
def test_the_same_noise_gives_the_tokens_of_transformers_sampler(gemma, monkeypatch, rule):
    rule = {"max_denoising_steps": 8} | rule
    config = SamplingConfig(max_new_tokens=10, uniform=rule, stop_at_eos=False)
    rollouts = generate(gemma.model, PROMPTS, config, seed=3)
    assert ("confidence_threshold" in rule) == any(each.passes < 3 * rule["max_denoising_steps"] for each in rollouts)

    settings = config.uniform.model_dump(exclude={"entropy_bound", "acceptance", "self_conditioning"})
    bound = EntropyBoundSamplerConfig(entropy_bound=config.uniform.entropy_bound)
    theirs = DiffusionGemmaGenerationConfig(**settings, sampler_config=bound, max_new_tokens=10, eos_token_id=[VOCAB])
    for index, (prompt, rollout) in enumerate(zip(PROMPTS, rollouts, strict=True)):
        rng, drawn = generator("rollout", (3, 0, index)), []

        def noise(*_, rng=rng, drawn=drawn, **keywords):
            """Theirs also renoises after a canvas's last step. That noise is the next canvas's first here."""
            if not (drawn and "batch_size" in keywords):
                drawn.append(torch.from_numpy(rng.integers(VOCAB, size=(1, 4))))
            return drawn[-1]

        def by_inverse_cdf(probabilities, num_samples, rng=rng):
            uniform = torch.from_numpy(rng.random((2, 4), np.float32)[0])
            return torch.searchsorted(probabilities.cumsum(-1), uniform[:, None], right=True)

        monkeypatch.setattr(EntropyBoundSampler, "initialize_canvas", noise)
        monkeypatch.setattr(torch, "multinomial", by_inverse_cdf)
        expected = gemma.stock.generate(torch.tensor([prompt]), generation_config=theirs).sequences[0, len(prompt) :]
        assert rollout.response_ids == expected.tolist()


@pytest.mark.parametrize("temperature", [1.0, 1.7])
def test_the_trajectory_is_what_the_sampler_drew_from(gemma, temperature):
    rule = {"max_denoising_steps": 4, "entropy_bound": 4.0}
    config = SamplingConfig(max_new_tokens=12, temperature=temperature, uniform=rule)
    keys = [(0, 0, index) for index in range(3)]
    rollouts = make_sampler(gemma.model, config, grouped=True).sample(PROMPTS, keys, 2)
    one_by_one = make_sampler(gemma.model, config.model_copy(update={"batch_size": 1}), grouped=True)
    assert [each.response_ids for each in one_by_one.sample(PROMPTS, keys, 2)] == [
        each.response_ids for each in rollouts
    ]
    plans = plan_group(TRAJECTORY, [Response.from_rollout(gemma.model.spec, each) for each in rollouts], keys[0])
    recorded = np.concatenate([each.drawn_log_probs[each.accepted] for each in rollouts])
    for positions in (8192, 30):
        assert_close(
            make_scorer(gemma.model, config, positions)(plans).log_probs, torch.tensor(recorded), atol=2e-4, rtol=0
        )
    assert all(each.drawn[each.canvases == 0][-1].tolist() == each.response_ids[:4] for each in rollouts)
    assert not all(each.accepted.all() for each in rollouts)


def test_the_policy_gradient_matches_enumeration(tmp_path):
    """Three tokens, a canvas of two, and two steps, of which the first accepts one position at random."""
    stock, prompt = write_diffusion_gemma(tmp_path, vocab=3, canvas=2).double(), [1, 0, 2]
    stock.set_experts_implementation("eager")
    canvases = list(product(range(3), repeat=2))
    reward = {canvas: float(canvas[0] - 2 * (canvas[0] == canvas[1])) for canvas in canvases}
    logits = {canvas: stock_logits(stock, prompt, canvas).double() for canvas in canvases}
    first, last = ({canvas: (z / t).softmax(-1) for canvas, z in logits.items()} for t in (2.0, 1.5))
    paths = []  # the first noise, the accepted position, the second canvas, the answer, and their probability
    for noise, at, second, answer in product(canvases, (0, 1), canvases, canvases):
        chance = first[noise][at, second[at]] * last[second][0, answer[0]] * last[second][1, answer[1]] / (9 * 2 * 3)
        paths.append((noise, at, second, answer, chance))
    assert sum(path[-1] for path in paths).item() == pytest.approx(1)
    sum(chance * reward[answer] for *_, answer, chance in paths).backward()

    model = load_model(tmp_path)
    rule = {"max_denoising_steps": 2, "t_max": 2.0, "t_min": 1.0, "acceptance": "random", "self_conditioning": False}
    config = SamplingConfig(max_new_tokens=2, uniform=rule | {"confidence_threshold": 0}, stop_at_eos=False)

    def scripted(noise, at, second, answer, _):
        """Random numbers that make the sampler take this path."""

        def inside(probabilities, tokens):
            return [(p.cumsum(0)[token] - p[token] / 2).item() for p, token in zip(probabilities, tokens, strict=True)]

        ids = iter([noise, second])
        numbers = iter([[inside(first[noise], second), [at, 1 - at]], [inside(last[second], answer), [0, 1]]])
        rng = SimpleNamespace(
            integers=lambda *_, **__: np.array(next(ids)), random=lambda *_: np.float32(next(numbers))
        )
        return Request(prompt, 5, (0, 0, 0), 0, rng, sampler.config.max_new_tokens, 0)

    with torch.no_grad():
        sampler = make_sampler(model, config.model_copy(update={"batch_size": len(paths)}), grouped=True)
        rollouts = sampler.decode([scripted(*path) for path in paths], 1)
    assert [tuple(each.response_ids) for each in rollouts] == [path[3] for path in paths]
    plans = plan_group(TRAJECTORY, [Response.from_rollout(model.spec, each) for each in rollouts], (0, 0, 0))
    weights = torch.tensor([chance.item() * reward[answer] for *_, answer, chance in paths])
    (weights * make_scorer(model, config)(plans).total()).sum().backward()
    for name, parameter in model.backbone.model.named_parameters():
        expected = stock.model.decoder.get_parameter(name).grad
        assert_close(parameter.grad, expected.float(), atol=2e-5, rtol=1e-3, msg=name)
    assert model.backbone.model.layers[0].self_attn.q_proj.weight.grad.abs().max() > 1e-3


def reply(model):
    tokens = np.array([*PROMPTS[2], 2, 7, 1, 8, 2, END_OF_TEXT_ID, END_OF_TEXT_ID, END_OF_TEXT_ID])
    return Response(model.spec, tokens, 11, 4, 23), tokens.tolist()


def test_the_surrogate_scores_each_corrupted_canvas_up_to_the_stop_token(gemma):
    response, tokens = reply(gemma.model)
    (plan,) = plan_group(EstimatorConfig(), [response], (0, 0, 0))
    expected = 0
    for view, count in zip(plan.views, (4, 2), strict=True):
        logits = stock_logits(gemma.stock, tokens[: view.start], view.ids.tolist())
        expected -= cross_entropy(logits[:count], torch.tensor(tokens[view.start :][:count]), reduction="sum")
    assert_close(
        make_scorer(gemma.model, SamplingConfig(temperature=0.5))([plan]).total()[0], expected, atol=1e-4, rtol=0
    )
    assert_close(estimate_log_likelihood(gemma.model, [tokens[:11]], [tokens[11:]])[0], expected, atol=1e-4, rtol=0)

    many = plan_group(EstimatorConfig(options={"views": 2000}), [response], (0, 0, 0))[0].views[:2000]
    changed = np.array([(view.ids != tokens[11:15]).sum() for view in many])
    assert np.bincount(changed) / 2000 == pytest.approx([0.2] * 5, abs=0.03)  # a uniform rate gives uniform counts


@pytest.mark.parametrize("share", [0, 1])
def test_the_supervised_loss_is_that_of_the_public_scripts(gemma, share):
    response, tokens = reply(gemma.model)
    objective = DenoisingObjective(gemma.model, DenoisingConfig(self_conditioning_share=share, next_token_weight=0.5))
    items, stock, denoising = [(response, (0, 0, 0))], gemma.stock, 0
    for view in objective.typical_plan(items[0]).views[:2]:
        canvas = tokens[: view.start], view.ids.tolist()
        logits = stock_logits(stock, *canvas, stock_logits(stock, *canvas) if share else None)
        denoising += cross_entropy(logits, torch.tensor(tokens[view.start :][:4])) / 2
    text = torch.tensor([tokens[:17]])
    encoded = stock.lm_head(stock.model.encoder(input_ids=text).last_hidden_state)[0, :-1]
    expected = denoising + 0.5 * cross_entropy(30 * (encoded / 30).tanh(), text[0, 1:])
    assert_close(objective.loss(items, Scorer(gemma.model)) / len(response), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("verb", "lora"), [("train", "{r: 2}"), ("sft", "null")])
def test_a_trained_model_exports_to_what_transformers_class_loads(gemma, workshop, tmp_path, verb, lora):
    settings = [f"model={gemma.folder}", f"rewards=[{workshop}/rewards.py:ids]", f"lora={lora}", "data.chat=false"]
    settings += [
        "sampling={max_new_tokens: 8, uniform: {max_denoising_steps: 3}}",
        "training.activation_checkpointing=true",
    ]
    settings += ["estimator={name: trajectory, options: {steps: 2}}"] * (verb == "train")
    run = train(workshop, tmp_path / "run", *settings, "training.max_steps=2", verb=verb)
    train(workshop, tmp_path / "resumed", *settings, "training.max_steps=1", verb=verb)
    resumed = train(workshop, tmp_path / "resumed", *settings, "training.max_steps=2", verb=verb, resume=True)
    assert_close(load_model(resumed / "final").logits(IDS), load_model(run / "final").logits(IDS), atol=0, rtol=0)
    assert metrics(run)[1].get("sampler_gap", 0) < 1e-4

    trained = load_model(run / "final")
    assert (trained.logits(IDS) - gemma.model.logits(IDS)).abs().max() > 0.01
    export_model(str(run / "final"), tmp_path / "exported")
    stock, found = DiffusionGemmaForBlockDiffusion.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert not any(found.values())
    assert_same_logits(trained, stock)
    assert_close(stock.model.encoder.vision_tower.state_dict(), gemma.stock.model.encoder.vision_tower.state_dict())


def test_a_loaded_model_of_transformers_class_is_adopted(gemma, tmp_path):
    stock = DiffusionGemmaForBlockDiffusion.from_pretrained(gemma.folder)
    assert_same_logits(trainer_for(tmp_path, stock).policy, stock)


@pytest.mark.parametrize("stops", [True, False])
def test_the_surrogate_scores_the_completion_and_keeps_no_record(gemma, stops):
    config = SamplingConfig(max_new_tokens=32, stop_at_eos=stops, temperature=50, uniform={"max_denoising_steps": 2})
    rollouts = make_sampler(gemma.model, config, grouped=True).sample(PROMPTS[:1], [(0, 0, 0)], 16)
    assert any(END_OF_TEXT_ID in rollout.response_ids[:-1] for rollout in rollouts)
    plans = plan_group(EstimatorConfig(), [Response.from_rollout(gemma.model.spec, r) for r in rollouts], (0, 0, 0))
    assert [sum(len(view.scored) for view in plan.views) for plan in plans] == [len(r.completion_ids) for r in rollouts]
    assert not any(plan.response.method_state for plan in plans)


def test_the_variance_lab_refuses_it_before_it_samples(gemma, workshop):
    recipe = load_recipe(workshop / "recipe.yaml", [f"model={gemma.folder}", "sampling={max_new_tokens: 8}"])
    with pytest.raises(UserError, match="no ELBO to measure estimators against"):
        run_lab(recipe, None, 3, 0)


def test_what_one_network_cannot_hold_is_refused(gemma, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=r"model\.(encoder\.language_model|decoder)\.layers\..*q_proj")
    peft.get_peft_model(copy.deepcopy(gemma.stock), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="encoder and decoder apart"):
        load_model(tmp_path / "adapter", base=gemma.folder)

    write_diffusion_gemma(tmp_path / "untied")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "untied/model.safetensors").items()}
    tensors["model.encoder.language_model.layers.1.layer_scalar"] += 1
    save_file(tensors, tmp_path / "untied/model.safetensors")
    with pytest.raises(UserError, match=r"layers\.1\.layer_scalar differs"):
        load_model(tmp_path / "untied")


@pytest.mark.parametrize(
    ("verb", "setting", "message"),
    [
        ("train", "estimator=random_block", "its estimators are full_block and trajectory"),
        ("train", "estimator.options={views: 2, stratified: true}", "stratified is about masks"),
        ("train", "sampling.threshold=0.9", "no use for `threshold`"),
        ("train", "model.mask_token=5", "denoises uniform noise"),
        ("sft", "objective=multi_tf", "Set objective=denoising"),
    ],
)
def test_settings_about_masks_are_refused(gemma, workshop, tmp_path, verb, setting, message):
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path, f"model={gemma.folder}", "sampling={max_new_tokens: 8}", setting, verb=verb)


def test_a_masked_model_is_refused_the_uniform_sampler_and_loss(workshop, tmp_path):
    with pytest.raises(UserError, match="for a model that has no mask token"):
        train(workshop, tmp_path, "sampling={uniform: {}}")
    with pytest.raises(UserError, match="Set objective=null"):
        train(workshop, tmp_path, "objective=denoising", verb="sft")
