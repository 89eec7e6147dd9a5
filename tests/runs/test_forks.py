"""`--resume-from`, against unbroken runs and against AdamW's own formula."""

import json
import shutil

import peft
import pytest
import torch

from rl_dlm.errors import UserError
from runs import assert_same_run, contents, lines, metrics, train, trainer_for, weights

BEST = ["training.eval_steps=1", "training.metric_for_best_model=rows", "training.load_best_model_at_end=true"]


@pytest.fixture(scope="module")
def first(workshop, tmp_path_factory):
    return train(workshop, tmp_path_factory.mktemp("forks") / "first")


@pytest.mark.parametrize(
    ("verb", "overrides"),
    [
        ("train", ["lora=null", "training.batches_ahead=1", *BEST]),
        ("sft", ["lora.dropout=0.3"]),
    ],
)
def test_a_fork_with_nothing_changed_equals_the_unbroken_run(workshop, tmp_path, verb, overrides):
    overrides = [*overrides, "training.lr_scheduler_type=cosine"]
    before = contents(unbroken := train(workshop, tmp_path / "unbroken", *overrides, verb=verb))
    fork = train(workshop, tmp_path / "fork", *overrides, verb=verb, resume_from=unbroken / "checkpoint-3")
    assert_same_run(fork, unbroken)
    assert contents(unbroken) == before
    assert json.loads((fork / "forks.json").read_text()) == {
        "forks": [{"run": str(unbroken), "step": 3, "changes": {}}]
    }


def test_a_fork_keeps_the_optimisers_state_and_the_reference_and_takes_the_new_settings(cli, workshop, first, tmp_path):
    settings = ["training.learning_rate=0.002", "training.weight_decay=0.5", "training.adam_beta2=0.5"]
    arguments = [first / "recipe.yaml", "--resume-from", first / "checkpoint-2", "training.output_dir=new", *settings]
    logged = cli("train", *arguments, "--json")
    assert [line.get("learning_rate") for line in logged] == [None, 0.01, 0.01, 0.002, 0.002]
    assert logged[3]["kl"] == metrics(first)[3]["kl"] > 0
    # The third gradient is the first run's, and follows from that run's moments.
    two, three = (torch.load(first / f"checkpoint-{step}/optimizer.pt")["state"] for step in (2, 3))
    moves = []
    for index in two:
        gradient = (three[index]["exp_avg"] - 0.9 * two[index]["exp_avg"]) / 0.1
        second = (0.5 * two[index]["exp_avg_sq"] + 0.5 * gradient**2) / (1 - 0.5**3)
        moves.append(0.002 * three[index]["exp_avg"] / (1 - 0.9**3) / (second.sqrt() + 1e-8))
    start, end = weights(first / "checkpoint-2"), weights(tmp_path / "new/checkpoint-3")
    made = [start[name] * (1 - 0.002 * 0.5) - end[name] for name in start]
    torch.testing.assert_close(*(torch.cat([t.flatten() for t in each]).sort()[0] for each in (made, moves)))


def test_another_kind_of_batch_goes_on_from_the_same_place_in_the_data_and_resumes_exactly(workshop, tmp_path):
    (tmp_path / "rows.csv").write_text("\n".join(["prompt", *map(str, range(100, 140))]))
    (tmp_path / "seen.py").write_text(
        "def seen(prompts, completions, trainer_state, **_):\n"
        f"    print(*dict.fromkeys(prompts), file=open('{tmp_path}/seen.txt', 'a'))\n"
        "    return [len(text) for text in completions]"
    )

    def drawn(name, *overrides, **flags):
        given = [f"data={{train: {tmp_path}/rows.csv}}", f"rewards=[{tmp_path}/seen.py:seen]", "training.max_steps=6"]
        (tmp_path / "seen.txt").write_text("")
        train(workshop, tmp_path / name, *given, *overrides, **flags)
        return (tmp_path / "seen.txt").read_text().split()

    order = (
        drawn("first", "training.max_steps=4", "training.batches_ahead=1")
        + drawn("all", "training.prompts_per_step=6")[6:]
    )
    changed = ["training.prompts_per_step=4", "objective.updates_per_batch=3", "training.batches_ahead=1"]
    assert drawn("fork", *changed, resume_from=tmp_path / "first/checkpoint-1") == order[3:11]
    assert [line["staleness"] for line in metrics(tmp_path / "fork")] == [0, 0, 1, 2, 3, 4]
    shutil.rmtree(tmp_path / "first")
    shutil.copytree(tmp_path / "fork", tmp_path / "broken", ignore=shutil.ignore_patterns("checkpoint-[3-6]", "final"))
    drawn("broken", *changed, resume=True)
    assert_same_run(tmp_path / "broken", tmp_path / "fork")


def test_a_fork_that_was_killed_before_it_saved_starts_from_its_checkpoint_again(workshop, first, tmp_path):
    fork = train(workshop, tmp_path / "fork", "training.learning_rate=0.1", resume_from=first / "checkpoint-3")
    shutil.copytree(fork, tmp_path / "killed", ignore=shutil.ignore_patterns("checkpoint-*", "final"))
    assert_same_run(train(workshop, tmp_path / "killed", "training.learning_rate=0.1", resume=True), fork)
    with pytest.raises(UserError, match="did not start from"):
        train(workshop, fork, "training.learning_rate=0.1", resume=True, resume_from=first / "checkpoint-2")


@pytest.mark.parametrize(
    ("checkpoint", "override", "message"),
    [
        ("checkpoint-2", "lora.r=4", "cannot carry over to lora.r: 2 -> 4"),
        ("checkpoint-2", "lora=null", "lora.r: 2 -> None"),
        ("checkpoint-2", "training.extra.optim=sgd", "training.extra.optim: None -> 'sgd'"),
        ("checkpoint-2", "training.deepspeed=zero2", "training.deepspeed: None -> 'zero2'"),
        ("checkpoint-2", "model.name={workshop}/bidirectional", "weights of model.name are not those"),
        ("checkpoint-2", "training.output_dir={first}", "needs another training.output_dir"),
        ("checkpoint-4", "training.seed=1", "Raise that"),
        ("checkpoint-9", "training.seed=1", "are: checkpoint-1, checkpoint-2"),
        ("final", "training.seed=1", "is no checkpoint"),
    ],
)
def test_what_cannot_carry_over_is_refused_by_name_and_nothing_is_written(
    cli, workshop, first, tmp_path, checkpoint, override, message
):
    before, settings = contents(first), ["training.output_dir=new", override.format(workshop=workshop, first=first)]
    for flag in ("--overwrite", "--dry-run"):
        assert message in cli(
            "train", workshop / "recipe.yaml", "--resume-from", first / checkpoint, *settings, flag, code=1
        )
    assert contents(first) == before and not (tmp_path / "new").exists()


def test_a_damaged_checkpoint_or_another_command_is_refused(workshop, first, tmp_path):
    with pytest.raises(UserError, match="is of `rl-dlm train`"):
        train(workshop, tmp_path / "new", verb="sft", resume_from=first / "checkpoint-2")
    (shutil.copytree(first, tmp_path / "copy") / "checkpoint-2/optimizer.pt").write_bytes(b"")
    with pytest.raises(UserError, match=r"optimizer\.pt is not as it was saved"):
        train(workshop, tmp_path / "new", resume_from=tmp_path / "copy/checkpoint-2")


def test_a_fork_whose_reward_is_edited_forgets_the_best_score_and_the_early_stop(workshop, tmp_path, caplog):
    def run(name, paid, **flags):
        (tmp_path / name).mkdir()  # another process would import the file anew
        (tmp_path / name / "pay.py").write_text(f"def pay(completions, **_): return [{paid}] * len(completions)")
        given = [f"rewards=[{{name: '{tmp_path / name}/pay.py:pay', verdict: true}}]", "eval.stop_at_accuracy=0.5"]
        return train(workshop, tmp_path / name, *given, *BEST, "training.metric_for_best_model=reward", **flags)

    first = run("first", 1)
    fork = run("fork", 0, resume_from=first / "checkpoint-1")
    assert "files.pay.py" in json.loads((fork / "forks.json").read_text())["forks"][0]["changes"]
    assert len(metrics(fork)) == 5 and (fork / "best-checkpoint").resolve().name == "checkpoint-2"
    assert "collapsing" not in caplog.text


def test_a_fork_outlives_its_parent_and_its_copy_of_the_best_can_be_forked(workshop, tmp_path):
    first, changed = train(workshop, tmp_path / "first", *BEST), [*BEST, "training.prompts_per_step=2"]
    fork = train(workshop, tmp_path / "fork", *changed, resume_from=(source := first / "checkpoint-3"))
    killed = shutil.copytree(fork, tmp_path / "killed", ignore=shutil.ignore_patterns("checkpoint-[34]", "final"))
    assert_same_run(train(workshop, killed, *changed, resume=True), fork)
    first = first.rename(tmp_path / "moved")
    train(workshop, fork, *changed, "training.max_steps=5", resume=True, resume_from=source)
    assert_same_run(train(workshop, tmp_path / "back", *BEST, resume_from=fork / "best-checkpoint"), first)


def test_a_curriculum_that_takes_every_row_goes_on_from_a_forks_place(workshop, tmp_path):
    given = [f"rewards=[{{name: '{workshop}/rewards.py:digits', verdict: true}}]", "objective.updates_per_batch=1"]
    first = train(workshop, tmp_path / "first", *given, "training.max_steps=1")
    given += ["objective.group_size=2"]
    plain = train(workshop, tmp_path / "plain", *given, resume_from=first / "checkpoint-1")
    taking = train(workshop, tmp_path / "all", *given, "data.curriculum={floor: 1}", resume_from=plain / "checkpoint-2")
    assert_same_run(taking, plain)
    assert_same_run(train(workshop, tmp_path / "off", *given, resume_from=taking / "checkpoint-3"), plain)


def test_a_script_forks_by_a_checkpoints_path_and_continues_when_it_is_run_again(tmp_path):
    def trainer(name, r=2, **settings):
        settings = {"max_steps": 3, "save_steps": 1, "objective": {"kl_weight": 0.1}} | settings
        return trainer_for(tmp_path / name, peft_config=peft.LoraConfig(r=r), **settings)

    trainer("first").train()
    trainer("fork", max_steps=2).train(str(checkpoint := tmp_path / "first/checkpoint-1"))
    trainer("fork").train(checkpoint)
    assert_same_run(tmp_path / "fork", tmp_path / "first")
    trainer("fork", max_steps=4).train(tmp_path / "fork/checkpoint-3")
    assert len(lines(tmp_path / "fork/metrics.jsonl")) == 4
    with pytest.raises(UserError, match=r"lora\.r: 2 -> 3"):
        trainer("other", r=3).train(checkpoint)


def test_a_script_forks_a_recipes_run(workshop, first, tmp_path):
    lora = peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear")
    trainer = trainer_for(tmp_path, str(workshop / "block_causal"), peft_config=lora, max_steps=3, learning_rate=0)
    trainer.train(first / "checkpoint-2")
    torch.testing.assert_close(weights(tmp_path / "final"), weights(first / "checkpoint-2"), atol=0, rtol=0)


def test_a_fork_is_an_arm_of_its_own_and_its_curve_starts_as_the_first_runs(cli, workshop, first, tmp_path):
    forks = [
        train(workshop, tmp_path / f"at-{step}", "training.learning_rate=0.1", resume_from=first / f"checkpoint-{step}")
        for step in (1, 3)
    ]
    rows = cli("compare", first, *forks, "--json")
    rate = "training.learning_rate="
    assert [row["arm"] for row in rows] == [f"{rate}0.01", f"{rate}0.1, fork.step=1", f"{rate}0.1, fork.step=3"]
    assert len({row["first"] for row in rows}) == 1 and metrics(forks[1])[:4] == metrics(first)[:4]
