"""What programs use of a trainer: callbacks and their control flags, its methods, and `extra`."""

import math
import shutil

import pytest
import torch
import transformers.training_args
from transformers import EarlyStoppingCallback, TrainerCallback

from oracles import PROMPTS, make_model
from rl_dlm import DiffusionGRPOTrainer, load_model
from rl_dlm.errors import UserError
from runs import assert_same_run, metrics, trainer_for, weights

EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


def on(**handlers):
    """A callback whose handlers take the state, the control flags and the event's keywords."""

    def method(handler):
        def handle(self, args, state, control, **more):
            handler(state, control, more)

        return handle

    return type("Callback", (TrainerCallback,), {event: method(handler) for event, handler in handlers.items()})()


def setting(flag, step, event="on_step_end"):
    return on(**{event: lambda state, control, _: state.global_step == step and setattr(control, flag, True)})


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_events_come_in_the_order_of_transformers_own_trainer(tmp_path):
    def recorder(seen):
        return on(**{e: lambda state, *_, e=e: seen.append((e, state.global_step, state.epoch)) for e in EVENTS})

    ours, theirs = [], []
    common = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_steps": 2, "eval_steps": 2}
    trainer_for(tmp_path / "ours", callbacks=[recorder(ours)], held_out=True, **common).train()

    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 6
    own = {"eval_strategy": "steps", "logging_steps": 1, "per_device_train_batch_size": 1, "use_cpu": True}
    args = transformers.TrainingArguments(tmp_path / "theirs", **common, **own)
    backbone = make_model().backbone
    backbone.set_attn_implementation("eager")
    transformers.Trainer(backbone, args, train_dataset=rows, eval_dataset=rows, callbacks=[recorder(theirs)]).train()

    first_evaluation = [("on_log", 0, 0), ("on_evaluate", 0, 0)]
    expected = [event for event in theirs if event[0] != "on_prediction_step"]
    assert ours == expected[:2] + first_evaluation + expected[2:]


def test_callbacks_are_given_the_live_model_optimiser_and_gradients(tmp_path):
    seen = {}

    def look(state, control, given):
        seen.update(given, norm=torch.cat([p.grad.flatten() for p in given["model"].parameters()]).norm())

    trainer = trainer_for(tmp_path, callbacks=[on(on_pre_optimizer_step=look)], max_grad_norm=1e-3)
    assert trainer.optimizer is None
    result = trainer.train()
    assert (seen["model"], seen["optimizer"], seen["lr_scheduler"]) == (
        trainer.model,
        trainer.optimizer,
        trainer.lr_scheduler,
    )
    assert float(seen["norm"]) == pytest.approx(1e-3, rel=1e-3) and metrics(tmp_path)[0]["grad_norm"] > 1e-2
    assert trainer.model is trainer.policy.backbone and not trainer.policy.training
    assert (result.global_step, trainer.state.global_step, trainer.args.max_steps) == (1, 1, 1)
    assert trainer.state.log_history[0]["reward"] == metrics(tmp_path)[0]["reward"]
    assert trainer.accelerator.is_main_process and trainer.is_world_process_zero()


@pytest.mark.parametrize("flag", ["should_training_stop", "should_epoch_stop"])
@pytest.mark.parametrize(
    ("event", "step"), [("on_step_end", 2), ("on_log", 2), ("on_substep_end", 1), ("on_step_begin", 1)]
)
def test_a_callback_stops_the_run_after_a_whole_step(tmp_path, flag, event, step):
    trainer = trainer_for(tmp_path, max_steps=5, gradient_accumulation_steps=2)
    trainer.add_callback(setting(flag, step, event))
    trainer.train()
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2]
    assert (tmp_path / "final").exists()


def test_a_callback_cannot_carry_the_run_past_max_steps(tmp_path):
    overwriting = on(
        on_step_end=lambda state, control, _: setattr(control, "should_training_stop", state.global_step > 4)
    )
    assert trainer_for(tmp_path, callbacks=[overwriting], max_steps=2).train().global_step == 2


def test_what_a_callback_logs_at_the_end_is_written(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.add_callback(on(on_train_end=lambda *_: trainer.log({"mine": 7})))
    trainer.train()
    assert metrics(tmp_path)[1:] == [{"step": 1, "mine": 7}]


def test_a_callback_asks_for_a_save_or_an_evaluation_or_cancels_one(tmp_path):
    cancel = on(on_step_end=lambda state, control, _: state.global_step == 3 and setattr(control, "should_save", False))
    callbacks = [setting("should_save", 1), setting("should_evaluate", 2), cancel]
    trainer_for(tmp_path, callbacks=callbacks, held_out=True, max_steps=4, save_steps=3).train()
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-4"]
    assert [line["step"] for line in metrics(tmp_path) if "eval/reward" in line] == [0, 2, 4]


def test_should_log_governs_the_callbacks_and_every_step_still_has_its_line(tmp_path):
    reported = []
    listener = on(on_log=lambda state, _, given: "loss" in given["logs"] and reported.append(state.global_step))
    trainer_for(
        tmp_path, callbacks=[setting("should_log", 2), listener], max_steps=3, extra={"logging_strategy": "no"}
    ).train()
    assert reported == [2]
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 3]


def test_what_a_callback_logs_joins_the_steps_line(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=2)
    trainer.add_callback(on(on_step_end=lambda state, *_: trainer.log({"mine": state.global_step * 10})))
    trainer.train()
    trainer.log({"later": 1})
    assert [(line["step"], line["mine"], "loss" in line) for line in metrics(tmp_path)] == [
        (1, 10, True),
        (2, 20, True),
    ]
    assert sum("loss" in entry for entry in trainer.state.log_history) == 2
    assert trainer.state.log_history[-1]["later"] == 1


def test_a_subclass_sees_each_log_and_save_and_a_callback_can_be_removed(tmp_path, monkeypatch):
    class Mine(DiffusionGRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"twice": 2 * logs.get("reward", 0)}, start_time)

        def save_model(self, output_dir=None):
            super().save_model(output_dir)
            (output_dir / "mine.txt").touch()

    with pytest.raises(UserError, match="Ported overrides compute_loss, which"):
        type("Ported", (DiffusionGRPOTrainer,), {"compute_loss": print})
    monkeypatch.setattr("runs.DiffusionGRPOTrainer", Mine)
    trainer = trainer_for(tmp_path, callbacks=[stop := setting("should_training_stop", 1)], max_steps=2)
    trainer.remove_callback(stop)
    trainer.train()
    assert [line["twice"] / line["reward"] for line in metrics(tmp_path)] == [2, 2]
    assert {path.parent.name for path in tmp_path.glob("*/mine.txt")} == {"checkpoint-2", "final"}


def test_evaluate_and_save_model_work_before_and_after_training(tmp_path):
    trainer, ids = trainer_for(tmp_path / "run", held_out=True, max_steps=2), torch.tensor([PROMPTS[1]])
    before = trainer.evaluate()
    trainer.save_model(tmp_path / "before")
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model(tmp_path / "after")
    first, _, last = metrics(tmp_path / "run")
    assert (before["eval_reward"], after["eval_reward"]) == (first["eval/reward"], last["eval/reward"])
    assert trainer.evaluate(ignore_keys=["reward"]).keys() == after.keys() - {"eval_reward"}
    torch.testing.assert_close(load_model(tmp_path / "before").logits(ids), make_model().logits(ids))
    torch.testing.assert_close(load_model(tmp_path / "after").logits(ids), trainer.policy.logits(ids))
    with pytest.raises(UserError, match="no held-out rows"):
        trainer_for(tmp_path / "other").evaluate()


def test_one_trainer_continues_its_own_run(tmp_path):
    settings = {"max_steps": 4, "lr_scheduler_type": "linear", "objective": {"updates_per_batch": 2}}
    trainer_for(tmp_path / "unbroken", **settings).train()
    trainer = trainer_for(
        tmp_path / "run", callbacks=[setting("should_save", 1), setting("should_training_stop", 2)], **settings
    )
    trainer.train()
    trainer.pop_callback(trainer.callback_handler.callbacks[2])
    assert trainer.train(resume_from_checkpoint=True).global_step == 4
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert trainer.train(resume_from_checkpoint=True) is None


def test_a_resume_takes_the_new_save_steps(tmp_path):
    trainer_for(tmp_path, max_steps=1, save_steps=100).train()
    trainer_for(tmp_path, max_steps=3, save_steps=2).train(resume_from_checkpoint=True)
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize("name", ["optimizer.pt", "episodes-0.pt", "trainer_state.json"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_checkpoint_is_named(tmp_path, name, damage):
    settings = {"objective": {"updates_per_batch": 2}}
    trainer_for(tmp_path, **settings).train()
    file = tmp_path / "checkpoint-1" / name
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(UserError, match=r"checkpoint-1 is damaged.*remove checkpoint-1 to start again"):
        trainer_for(tmp_path, max_steps=2, **settings).train(resume_from_checkpoint=True)
    shutil.rmtree(file.parent)
    shutil.rmtree(tmp_path / "final")
    assert trainer_for(tmp_path, max_steps=2, **settings).train(resume_from_checkpoint=True).global_step == 2


def test_early_stopping_reads_the_best_metric(tmp_path):
    settings = {"max_steps": 9, "eval_steps": 1, "learning_rate": 0, "metric_for_best_model": "reward"}
    trainer = trainer_for(tmp_path, callbacks=[EarlyStoppingCallback(3)], held_out=True, **settings)
    assert trainer.train().global_step == 4  # the best is set in step 1, and never beaten
    assert trainer.state.best_metric == metrics(tmp_path)[1]["eval/reward"]


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        (
            {"adam_beta2": 0.7, "extra": {"adam_beta1": 0.5, "adam_epsilon": 0.01}},
            lambda parameters: torch.optim.Adam(parameters, 0.01, (0.5, 0.7), 0.01),
        ),
        ({"extra": {"optim": "rmsprop"}}, lambda parameters: torch.optim.RMSprop(parameters, 0.01)),
        (
            {"extra": {"optim": "sgd", "optim_args": "momentum=0.5"}},
            lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.5),
        ),
    ],
    ids=["adam", "rmsprop", "sgd"],
)
def test_the_optimiser_keys_give_the_updates_of_torchs_own(tmp_path, caplog, settings, optimizer):
    trainer_for(tmp_path / "keys", max_steps=3, **settings).train()
    assert "no effect" not in caplog.text
    own = trainer_for(tmp_path / "own", max_steps=3)
    own.optimizer = optimizer(own.model.parameters())
    own.train()
    torch.testing.assert_close(weights(tmp_path / "keys/final"), weights(tmp_path / "own/final"))


def test_weight_decay_spares_the_norms(tmp_path):
    flat = {"reward": lambda completions, **_: [0.0] * len(completions)}
    trainer_for(tmp_path, weight_decay=10, **flat).train()
    before = make_model().backbone.state_dict()
    for name, tensor in weights(tmp_path / "final").items():
        torch.testing.assert_close(tensor, before[name] * (1 if "norm" in name else 0.9))


def test_the_scheduler_keys_shape_the_learning_rate(tmp_path):
    schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 1, "extra": {"lr_scheduler_kwargs": {"num_cycles": 1}}}
    trainer_for(tmp_path, max_steps=5, **schedule).train()
    expected = [0, *(0.01 * (1 + math.cos(2 * math.pi * step / 4)) / 2 for step in range(4))]
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx(expected)


def test_an_assigned_schedule_is_used(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=3)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.4)
    trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
    trainer.train()
    assert [line["learning_rate"] for line in metrics(tmp_path)] == [0.4, 0.2, 0.1]


def test_tf32_and_the_reporting_keys_reach_their_readers(tmp_path, monkeypatch, caplog):
    switched = []
    monkeypatch.setattr(transformers.training_args, "is_torch_tf32_available", lambda: True)
    monkeypatch.setattr(transformers.training_args, "enable_tf32", switched.append)
    args = trainer_for(tmp_path, extra={"tf32": True, "run_name": "mine", "project": "ours"}).args
    assert (switched, args.run_name, args.project) == ([True], "mine", "ours")
    assert "no effect" not in caplog.text


def test_a_schedules_options_are_named_if_the_rate_is_constant(tmp_path, caplog):
    trainer_for(tmp_path, extra={"lr_scheduler_kwargs": {"num_cycles": 1}})
    assert "lr_scheduler_kwargs has no effect" in caplog.text


def test_an_edit_of_the_arguments_is_refused_and_not_ignored(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.args.learning_rate = 0.5
    with pytest.raises(UserError, match="Set learning_rate in the DiffusionGRPOConfig"):
        trainer.train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extra": {"optim": "lomo"}}, "outside the update"),
        ({"extra": {"optim": "grokadamw"}}, "cannot build the optimiser grokadamw"),
        ({"extra": {"optim": "adam"}}, "not a valid"),
        ({"extra": {"ddp_timeout": "long"}}, "ddp_timeout"),
        ({"lr_scheduler_type": "cosine", "extra": {"lr_scheduler_kwargs": {"cycles": 1}}}, "lr_scheduler_kwargs"),
    ],
)
def test_a_bad_extra_key_is_refused_before_the_folder_is_written(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        trainer_for(tmp_path, **settings).train()
    assert not list(tmp_path.iterdir())
