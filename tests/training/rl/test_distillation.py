"""Teachers and their divergences, against one dense pass for each state."""

import copy
import shutil
from functools import partial

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from oracles import KINDS, MASK, PROMPTS, STOP, VOCAB, Plain, gradient, make_model
from rl_dlm import DiffusionDistillationConfig, DiffusionDistillationTrainer, SamplingConfig, generate
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.divergence import divergence
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.teacher_scorer import TeacherScorer
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.tiny import tiny_tokenizer
from rl_dlm.recipe.load import load_recipe
from rl_dlm.runs.folder import RunFolder
from rl_dlm.training.dry_run.report import dry_run_report
from runs import SGD, assert_same_run, digits, episodes_of, metrics, train, trainer_for, update_of

ROWS = [{"prompt": prompt} for prompt in PROMPTS]
WORDS = [token for token in range(VOCAB) if token != MASK]
DISTILL = ["objective={name: distill}", "rewards=[]"]


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """The folder of a plain causal LM, whose files say nothing of diffusion."""
    folder, model = tmp_path_factory.mktemp("causal"), make_model(seed=1)
    model.backbone.config.eos_token_id = model.backbone.generation_config.eos_token_id = STOP
    Plain(model).backbone.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder


def distilling(folder, model, teacher, rewards=None, peft_config=None, held_out=None, **settings):
    settings = SGD | {"max_steps": 1, "prompts_per_step": 5, "max_completion_length": 7} | settings
    args = DiffusionDistillationConfig(folder, **settings)
    return DiffusionDistillationTrainer(
        model, teacher, args, ROWS, held_out, peft_config=peft_config, reward_funcs=rewards
    )


def dense_divergence(student, teacher, beta):
    p, q = (torch.distributions.Categorical(logits=each[WORDS]) for each in (student, teacher))
    if beta in (0, 1):
        return torch.distributions.kl_divergence(*((p, q) if beta else (q, p)))
    mixture = torch.distributions.Categorical(probs=beta * q.probs + (1 - beta) * p.probs)
    return sum(share * torch.distributions.kl_divergence(each, mixture) for share, each in ((beta, q), (1 - beta, p)))


def in_state(plain, rollout, position, masked, temperature, student=None):
    """The log-probabilities at a position, where its block has these masks, and so has all that follows the block."""
    prompt, text = rollout.prompt_ids, rollout.prompt_ids + rollout.response_ids
    block = next(each for each in (student or plain).blocks(prompt, len(rollout.response_ids)) if position in each)
    masked = masked if position in masked else block  # a first token, which comes before the others
    ids = [MASK if at in masked else token for at, token in enumerate(text[: block[-1] + 1])]
    return plain.log_probs(prompt, ids + [MASK] * (len(prompt) + rollout.canvas_length - len(ids)), temperature)[
        position
    ]


def same_state(model, student):
    return partial(in_state, Plain(model), student=student)


def revealing_state(model):
    plain = Plain(model)

    def target(rollout, position, masked, temperature):
        *before, token = rollout.response_ids[: position - len(rollout.prompt_ids) + 1]
        if STOP in before and token != STOP:
            return None
        steps = dict(enumerate(rollout.reveal_steps, len(rollout.prompt_ids)))
        return in_state(plain, rollout, position, [at for at in steps if steps[at] >= steps[position]], temperature)

    return target


def finished_text(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)

    def target(rollout, position, masked, temperature):
        before = (rollout.prompt_ids + rollout.response_ids)[:position]
        ended = STOP in before[len(rollout.prompt_ids) :]
        return None if ended else model(torch.tensor([before])).logits[0, -1] / temperature

    return target


def dense_sums(plain, episodes, target, beta, temperature):
    """The weighted sums of the divergence, of its weights, and of dParallel's term."""
    total = weights = entropies = 0
    for turn in (turn for episode in episodes for turn in episode.turns):
        text = turn.rollout.prompt_ids + turn.rollout.response_ids
        for view in turn.plan.views:
            masked = (view.start + np.flatnonzero(view.ids == MASK)).tolist()
            for position, weight in zip(view.scored.tolist(), view.weights.tolist(), strict=True):
                student = in_state(plain, turn.rollout, position, masked, temperature)
                if (teacher := target(turn.rollout, position, masked, temperature)) is None:
                    continue
                if student.argmax() == text[position]:
                    entropies += (
                        weight * torch.distributions.Categorical(logits=student[WORDS] * temperature / 0.5).entropy()
                    )
                total, weights = total + weight * dense_divergence(student, teacher.detach(), beta), weights + weight
    return total, weights, entropies


@pytest.mark.parametrize(
    ("kind", "teacher", "estimator", "beta"),
    [
        ("block_causal", "block_causal_shifted", "all_masked", 1),
        ("block_causal_shifted", "block_causal", "full_block", 0),
        ("block_causal_shifted", "bidirectional", "full_block", 0.5),
        ("block_causal_from_prompt_end", "encoder", "trajectory", 0.5),
        ("bidirectional", "block_causal_from_prompt_end", "all_masked", 0.2),
        ("block_causal_shifted", "causal", "all_masked", 0),
        ("bidirectional", "causal", "full_block", 1),
        ("block_causal", "causal", "trajectory", 0.9),
        ("block_causal_shifted", "self", "all_masked", 0.5),
        ("bidirectional_shifted", "self", {"name": "trajectory", "options": {"merge": 2}}, 1),
        ("block_causal_shifted", "self", "full_block", 0),
    ],
)
def test_each_divergence_and_its_update_equal_a_dense_computation(
    tmp_path, causal, monkeypatch, kind, teacher, estimator, beta
):
    monkeypatch.setattr(TeacherScorer, "logits_per_call", 9 * VOCAB)
    plain = Plain(model := make_model(kind))
    if teacher in ("self", "causal"):
        teacher, target = ("self", revealing_state(model)) if teacher == "self" else (causal, finished_text(causal))
    else:
        target = same_state(teacher := make_model(teacher, seed=1), plain)
    settings = {"temperature": 0.8, "beta": beta, "estimator": estimator, "positions_per_pass": 40}
    trainer = distilling(tmp_path, model, teacher, objective={"entropy_weight": 0.3}, **settings)
    update, episodes = update_of(trainer), episodes_of(trainer)
    total, weights, entropies = dense_sums(plain, episodes, target, beta, 0.8)
    assert total > 0.1 and entropies > 0
    assert metrics(tmp_path)[0]["teacher_divergence"] == pytest.approx(total.item() / weights, rel=1e-3)
    loss = (total + 0.3 * entropies) / sum(len(each.reply.response_ids) for each in episodes)
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-3)
    torch.testing.assert_close(update, -gradient(loss, plain.backbone), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_beta_means_what_it_does_in_trl(beta):
    generator = torch.Generator().manual_seed(0)
    student, teacher = (3 * torch.randn(5, 7, generator=generator) for _ in range(2))
    expected = _chunked_divergence_loss(
        student[None], teacher[None], torch.eye(7), torch.eye(7), torch.ones(1, 5), beta
    )
    torch.testing.assert_close(divergence(student.log_softmax(1), teacher.log_softmax(1), beta).mean(), expected[0])


@pytest.mark.parametrize(("kind", "beta"), [*zip(KINDS, [0, 0.5, 1, 0.1] * 2, strict=True)])
def test_a_teacher_equal_to_the_student_gives_no_gradient_even_under_adam(tmp_path, kind, beta):
    model = make_model(kind)
    lora = peft.LoraConfig(r=2, target_modules="all-linear") if beta == 0.5 else None
    trainer = distilling(
        tmp_path, model, copy.deepcopy(model), digits, lora, beta=beta, extra={}, estimator="full_block"
    )
    assert not update_of(trainer).any()
    assert (metrics(tmp_path)[0]["teacher_divergence"], metrics(tmp_path)[0]["grad_norm"]) == (0, 0)


def test_a_teacher_adds_its_term_to_a_policy_loss_or_goes_to_a_users_loss(tmp_path, causal):
    def own(batch):
        teacher = batch.teacher
        assert teacher.log_probs.shape == batch.new.log_probs.shape and not teacher.log_probs.requires_grad
        return teacher.sum_by_plan(teacher.weights * teacher.divergences) * batch.completion_count / batch.token_count

    def update(name, **settings):
        return update_of(trainer_for(tmp_path / name, estimator="full_block", **SGD, **settings))

    taught = update("taught", teacher=str(causal), objective={"name": "distill"})
    both = update("both", teacher=str(causal), objective={"teacher_weight": 0.3})
    assert taught.norm() > 0.1
    torch.testing.assert_close(both, update("rewarded") + 0.3 * taught, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(update("own", teacher=str(causal), objective={"name": own}), taught)


def test_correct_only_drops_wrong_completions_and_greedy_ones_are_scored_at_temperature_1(tmp_path):
    plain, target = Plain(model := make_model()), revealing_state(model)
    reward = {"name": lambda prompts: [float(len(each) > 5) for each in prompts], "verdict": True}
    trainer = distilling(tmp_path, model, "self", [reward], objective={"correct_only": True}, temperature=0)
    update, right = update_of(trainer), [each for each in episodes_of(trainer) if each.correct]
    loss = dense_sums(plain, right, target, 0.5, 1)[0] / sum(len(each.reply.response_ids) for each in right)
    assert len(right) == 3
    torch.testing.assert_close(update, -gradient(loss, plain.backbone), atol=1e-4, rtol=1e-3)


def test_no_logits_are_kept_for_the_backward_pass(tmp_path, causal):
    trainer, shapes = distilling(tmp_path, make_model(), causal, objective={"entropy_weight": 1}), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: shapes.append(each.shape[1:]) or each, lambda each: each
    ):
        trainer.train()
    assert (32,) in shapes and (VOCAB,) not in shapes


def test_the_student_comes_closer_to_its_teacher_on_held_out_prompts(tmp_path, causal):
    settings = {"extra": {}, "learning_rate": 0.01, "max_steps": 20, "num_generations": 2, "eval": {"samples": 4}}
    settings |= {"metric_for_best_model": "teacher_divergence", "eval_steps": 20}
    held_out = [{"prompt": each[::-1]} for each in PROMPTS]
    (trainer := distilling(tmp_path, make_model(), causal, held_out=held_out, **settings)).train()
    assert trainer.state.best_global_step == 20
    first, *_, last = metrics(tmp_path)
    assert last["eval/teacher_divergence"] < 0.7 * first["eval/teacher_divergence"]
    assert not {"reward", "left_out", "no_spread_share", "teacher_tokens"} & last.keys()


@pytest.mark.parametrize("seed", range(3))
def test_all_masked_draws_recorded_states_and_weighs_each_block_by_its_length(seed):
    model, config = make_model(seed=seed), EstimatorConfig(name="all_masked", options={"steps": seed + 1})
    for rollout in generate(model, PROMPTS, SamplingConfig(max_new_tokens=11, threshold=0.4), seed=seed):
        response = Response.from_rollout(model.spec, rollout)
        (plan,) = plan_group(config, [response], (seed, 0, 0))
        for block in response.blocks:
            steps, views = response.reveal_steps[block], [view for view in plan.views if view.scored[0] in block]
            states = {tuple(view.scored) for view in views}
            assert len(states) == min(seed + 1, len(set(steps)))
            assert states <= {tuple(block[steps >= step]) for step in steps}
            assert sum(view.weights.sum() for view in views) == pytest.approx(len(block))
        assert all(
            (view.start + np.flatnonzero(view.ids == MASK)).tolist() == view.scored.tolist() for view in plan.views
        )


def test_a_teacher_may_have_more_embeddings_and_other_added_tokens(tmp_path):
    student, teacher = make_model(), make_model(seed=1)
    expected = update_of(distilling(tmp_path / "same", make_model(), copy.deepcopy(teacher)))
    teacher.backbone.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    teacher.tokenizer.add_special_tokens({"mask_token": "<other_mask>"})
    table = teacher.backbone.get_input_embeddings().weight.data
    table[VOCAB], table[MASK] = table[MASK].clone(), 0
    teacher.spec = teacher.spec.model_copy(update={"mask_id": VOCAB})
    torch.testing.assert_close(update_of(distilling(tmp_path / "wider", student, teacher)), expected)


def test_a_teacher_with_another_vocabulary_is_refused_before_training_and_by_the_dry_run(workshop, tmp_path):
    teacher = make_model()
    teacher.backbone.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
    teacher.tokenizer = tiny_tokenizer(["word"])
    save_model(teacher, tmp_path / "teacher")
    settings = [f"teacher={tmp_path / 'teacher'}", f"training.output_dir={tmp_path / 'run'}"]
    message = "another vocabulary: id 13 is None to the student, and 'word' to the teacher"
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path / "run", *settings)
    with pytest.raises(UserError, match=message):
        dry_run_report(load_recipe(workshop / "recipe.yaml", settings), "train")
    assert not (tmp_path / "run").exists()


def test_episodes_must_fit_the_teachers_positions(tmp_path):
    student, teacher = make_model(), make_model(seed=1)
    teacher.backbone.config.max_position_embeddings = student.max_positions - 1

    def with_turns(**limit):
        turns = {"respond": lambda messages, **_: [{"role": "user", "content": "7"}], "max_turns": 2} | limit
        args = DiffusionDistillationConfig(tmp_path, max_steps=1, max_completion_length=4, turns=turns)
        return DiffusionDistillationTrainer(student, teacher, args, ROWS)

    with pytest.raises(UserError, match=r"teacher: An episode may take \d+ positions.*turns.max_tokens"):
        with_turns()
    with_turns(max_tokens=32).train()
    assert metrics(tmp_path)[0]["teacher_divergence"] > 0


def test_a_teacher_that_cannot_read_the_prompts_is_refused(tmp_path):
    student, teacher = make_model(), make_model(seed=1)
    teacher.backbone.config.max_position_embeddings = 12
    with pytest.raises(UserError, match=r"teacher: A prompt and its response take \d+ positions"):
        distilling(tmp_path, student, teacher)

    student, teacher = make_model(), make_model(seed=1)
    for model, added in ((student, ["<user>", "<bot>"]), (teacher, ["<bot>", "<user>"])):
        model.tokenizer = copy.deepcopy(model.tokenizer)
        model.tokenizer.add_tokens(added, special_tokens=True)
        model.backbone.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    with pytest.raises(UserError, match="is '<user>' to the student, and '<bot>' to the teacher"):
        DiffusionDistillationTrainer(student, teacher, DiffusionDistillationConfig(tmp_path), [{"prompt": "<user>1"}])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (DISTILL, "distill needs a teacher"),
        (["objective.beta=0.1"], "objective.beta needs a teacher. .* objective.kl_weight"),
        (["teacher=self", "rewards=[]"], "or set objective=distill"),
        (["teacher=self", "objective.group_size=1"], "group_size must be at least 2"),
        (["teacher=self", "estimator=all_masked"], "estimates no likelihood"),
        (["teacher=self", "estimator=trajectory"], "has nothing to add"),
        (["teacher={name: self, dtype: float32}"], "takes no other keys"),
        (["teacher={name: x, device: cpu}"], "remove teacher.device"),
        (["teacher={name: x, stop_tokens: [1]}"], "remove teacher.stop_tokens"),
        (["teacher=self", *DISTILL, "objective.correct_only=true"], "needs a reward with verdicts"),
        (["teacher=self", *DISTILL, "objective.advantage=mean"], "distill has no use for `advantage`"),
        (["teacher=self", *DISTILL, "objective.kl_weight=0.1"], "distill has no use for `kl_weight`"),
        (["teacher={name: WORKSHOP/block_causal, block_size: 2}"], "blocks of 2 from the sequence_start, and the"),
        (["teacher=WORKSHOP/missing"], "teacher: .*missing"),
    ],
)
def test_a_recipe_that_cannot_distil_is_refused(workshop, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path, *(each.replace("WORKSHOP", str(workshop)) for each in overrides))


def test_a_run_resumes_with_its_teacher_wherever_it_is_and_only_a_fork_takes_another(workshop, tmp_path, causal):
    settings = [*DISTILL, "objective.updates_per_batch=2", "training.eval_steps=1"]
    unbroken = train(workshop, tmp_path / "unbroken", *settings, f"teacher={causal}")
    resumed = train(workshop, tmp_path / "resumed", *settings, f"teacher={causal}", "training.max_steps=1")
    other = f"teacher={workshop / 'bidirectional'}"
    with pytest.raises(UserError, match=r"weights of teacher\.name"):
        train(workshop, resumed, *settings, other, resume=True)
    moved = shutil.copytree(causal, tmp_path / "moved")
    assert_same_run(train(workshop, resumed, *settings, f"teacher={moved}", resume=True), unbroken)
    fork = train(workshop, tmp_path / "fork", *settings, other, resume_from=unbroken / "checkpoint-1")
    assert "teacher.name" in RunFolder(fork).read_forks()[0]["changes"]
    assert metrics(fork)[-1]["teacher_divergence"] != metrics(unbroken)[-1]["teacher_divergence"]


def test_the_front_takes_a_teacher_as_trl_does(tmp_path, causal):
    named = update_of(distilling(tmp_path / "named", make_model(), None, teacher_model_name_or_path=str(causal)))
    assert update_of(distilling(tmp_path / "loaded", make_model(), AutoModelForCausalLM.from_pretrained(causal))).equal(
        named
    )
    with pytest.raises(UserError, match=r"weights of teacher"):
        distilling(tmp_path / "loaded", make_model(), make_model(seed=2), max_steps=2).train(True)
    for teacher, settings, message in [
        (None, {}, "Give one teacher"),
        ({"maths": str(causal)}, {}, "A run has one teacher"),
        (causal, {"beta": 2}, "beta sets objective.beta"),
        (make_model(), {"teacher_model_revision": "main"}, "already loaded"),
    ]:
        with pytest.raises(UserError, match=message):
            distilling(tmp_path / "refused", make_model(), teacher, **settings)


def test_the_dry_run_counts_the_teachers_weights_and_work(workshop, tmp_path, causal):
    def report(*overrides):
        settings = [f"training.output_dir={tmp_path}", "model.dtype=float32", *overrides]
        return dry_run_report(load_recipe(workshop / "recipe.yaml", settings), "train")

    alone, taught = report(), report(f"teacher={causal}")
    weights = sum(each.nbytes for each in make_model().parameters()) / 1e9
    assert taught["memory_gb"]["teacher"] == pytest.approx(weights, rel=1e-3) and "teacher" not in alone["memory_gb"]
    assert taught["flops"]["update"] > 1.05 * alone["flops"]["update"]
