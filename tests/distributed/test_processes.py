"""Real processes, on loopback."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from documented import write_examples
from layouts import write_diffusion_gemma
from rl_dlm import load_model
from rl_dlm.distributed.launch import LAUNCH_FOLDER
from rl_dlm.errors import UserError
from runs import assert_same_run, faulty, finish, lines, metrics, start, train, weights
from several_runs import continue_runs

pytestmark = pytest.mark.processes

# A larger epsilon keeps Adam from blowing rounding noise in a zero gradient up to a full step.
STEADY = "training.extra.adam_epsilon=1e-4"
BIDIRECTIONAL = ["model.name={workshop}/bidirectional", "training.positions_per_pass=40"]
IDLE_RANK = "training.prompts_per_step=1"
PAIRS = ["data.columns={{chosen: completion, rejected: prompt}}"]
CACHED = ["sampling.cache=dual", "estimator.name=trajectory", "estimator.cache=dual"]


def launch(workshop, folder, *arguments, verb="train", **options):
    return start(verb, workshop / "recipe.yaml", f"training.output_dir={folder}", *arguments, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.001)


def logged_steps(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(alive, processes)):
        assert time.monotonic() < deadline, "a process was left behind"
        time.sleep(0.02)


ZERO3, ACCUMULATED = "training.deepspeed={zero3}", "training.gradient_accumulation_steps=2"
AHEAD = "training.batches_ahead=1"
BEST = ["training.eval_steps=1", "training.metric_for_best_model=rows", "training.load_best_model_at_end=true"]
UNIFORM = ["model={gemma}", "sampling={{max_new_tokens: 8, uniform: {{max_denoising_steps: 2}}}}", "data.chat=false"]
UNIFORM += ["rewards=[{workshop}/rewards.py:ids]", "training.max_steps=2"]
CHECKPOINTED, SHARDED = "training.activation_checkpointing=true", "training.gather_for_rollouts=false"
CURRICULUM = ["data.task_column=completion", "data.curriculum=pass_rate", "rewards.0.verdict=true"]
TURNS = ["turns={{respond: '{workshop}/rewards.py:echo', max_turns: 3}}", "rewards=[{workshop}/rewards.py:said]"]
BY_TOKEN = ["rewards=[{workshop}/rewards.py:by_token]", "training.max_steps=2", "training.prompts_per_step=1"]
TAUGHT = ["objective.entropy_weight=0.1", "training.positions_per_pass=60", "training.max_steps=2"]
# The verb, the settings of both runs, and those of the run on two processes.
UNDER_ZERO = {
    "zero1-offload": ("train", ["lora=null"], ["training.deepspeed=zero1", "training.offload_optimizer=true"]),
    "zero2": ("train", [], ["training.deepspeed=zero2", ACCUMULATED]),
    "zero3": ("train", [], [ZERO3, CHECKPOINTED]),
    "zero2-curriculum": ("train", [*CURRICULUM, IDLE_RANK], ["training.deepspeed=zero2"]),
    "zero3-best": ("train", BEST, [ZERO3]),
    "zero3-ahead": ("train", [AHEAD, "objective.updates_per_batch=1"], [ZERO3]),
    "zero3-idle-rank": ("train", [IDLE_RANK], [ZERO3, CHECKPOINTED, ACCUMULATED]),
    "zero3-sharded": ("train", ["lora=null", "sampling.batch_size=3"], [ZERO3, SHARDED]),
    "zero3-bidirectional": ("train", [*BIDIRECTIONAL, "objective.kl_weight=0"], ["training.deepspeed=zero3"]),
    "zero3-cached": ("train", [*BIDIRECTIONAL, *CACHED], [ZERO3, SHARDED]),
    "zero3-sharded-turns": ("train", [*TURNS, "sampling.batch_size=3", "training.max_steps=2"], [ZERO3, SHARDED]),
    "zero2-credit": ("train", [*BY_TOKEN, "objective.scale_rewards=batch"], ["training.deepspeed=zero2"]),
    "zero3-teacher": ("train", [*TAUGHT, "teacher={workshop}/bidirectional", "lora=null"], [ZERO3, CHECKPOINTED]),
    "zero3-self-teacher": ("train", [*TAUGHT, "teacher=self", IDLE_RANK], [ZERO3, SHARDED]),
    "zero3-sft": ("sft", ["objective=multi_tf"], [ZERO3, ACCUMULATED]),
    "zero3-dsl": ("sft", [BIDIRECTIONAL[0], "objective=dsl", IDLE_RANK], [ZERO3]),
    "zero3-uniform": ("train", [*UNIFORM, "estimator=trajectory", IDLE_RANK], [ZERO3]),
    "zero2-denoising": ("sft", [*UNIFORM, "objective=denoising", "lora=null", IDLE_RANK], ["training.deepspeed=zero2"]),
    "zero3-vrpo": ("sft", ["objective=vrpo", "lora=null", *PAIRS], [ZERO3]),
}
FORKED = ("zero2", "zero3-ahead")
OTHER = ["training.learning_rate=0.03", "training.max_grad_norm=0.01", "training.weight_decay=0.5"]
OTHER += ["training.adam_beta2=0.5", "training.lr_scheduler_type=linear", "training.prompts_per_step=2"]


def assert_as_on_one_process(two, one):
    torch.testing.assert_close(weights(two / "final"), weights(one / "final"), atol=2e-5, rtol=0, msg=two.name)
    assert metrics(two) == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in metrics(one)], two.name
    assert metrics(one)[0]["eval/rows"] == 5
    assert len({len(sample["completion"]) for sample in lines(one / "samples.jsonl")}) > 1
    ids = torch.tensor([[3, 1, 4, 1]])
    torch.testing.assert_close(*(load_model(each / "final").logits(ids) for each in (two, one)), atol=1e-3, rtol=0)


def test_two_processes_give_the_weights_of_one(workshop, tmp_path):
    process = launch(workshop, tmp_path / "two", STEADY, IDLE_RANK, ACCUMULATED, "--processes", 2, "--json")
    one = train(workshop, tmp_path / "one", STEADY, IDLE_RANK)
    assert list(map(json.loads, finish(process)[0].splitlines())) == lines(tmp_path / "two/metrics.jsonl")
    assert_as_on_one_process(tmp_path / "two", one)


def test_two_processes_under_zero_give_the_weights_of_one_also_in_forks(workshop, tmp_path, zero3):
    """The runs share a pair of processes, since starting those takes longer than any of them."""

    def filled(texts):
        return [STEADY, *(text.format(workshop=workshop, zero3=zero3, gemma=tmp_path / "gemma") for text in texts)]

    write_diffusion_gemma(tmp_path / "gemma")
    recipe = workshop / "recipe.yaml"
    runs = (
        [recipe, f"training.output_dir={tmp_path / name}", *filled(a + b)] for name, (_, a, b) in UNDER_ZERO.items()
    )
    runs = dict(zip(UNDER_ZERO, runs, strict=True))

    def fork(name, folder, *settings):
        return [*runs[name], f"training.output_dir={tmp_path / folder}", *settings, tmp_path / name / "checkpoint-1"]

    forks = [fork(name, f"{name}-same") for name in FORKED] + [fork(name, f"{name}-other", *OTHER) for name in FORKED]
    continue_runs(2, [*runs.values(), *forks])
    for name, (verb, common, _) in UNDER_ZERO.items():
        assert_as_on_one_process(tmp_path / name, train(workshop, tmp_path / f"{name}-one", *filled(common), verb=verb))
    for name in FORKED:
        assert_same_run(tmp_path / f"{name}-same", tmp_path / name)
        settings, start = [*filled(UNDER_ZERO[name][1]), *OTHER], tmp_path / f"{name}-one/checkpoint-1"
        one = train(workshop, tmp_path / f"{name}-other-one", *settings, resume_from=start)
        assert_as_on_one_process(tmp_path / f"{name}-other", one)
    first_of_equals = weights(tmp_path / "zero3-best/checkpoint-1")
    torch.testing.assert_close(weights(tmp_path / "zero3-best/final"), first_of_equals, atol=0, rtol=0)


def test_an_evaluation_on_two_processes_equals_that_on_one(cli, workshop, tmp_path):
    arguments = ["eval", workshop / "recipe.yaml", "eval={samples: 3, measures: [length]}", "--json"]
    arguments += ["--trained", workshop / "bidirectional", "--trained", workshop / "block_causal"]
    process = start(*arguments, "--output-dir", tmp_path / "two", "--processes", 2)
    one = cli(*arguments, "--output-dir", tmp_path / "one")
    two = list(map(json.loads, finish(process)[0].splitlines()))
    assert [row["role"] for row in two] == ["base", "trained-1", "trained-2"]
    for alone, together in zip(one, two, strict=True):
        assert lines(Path(alone.pop("generations"))) == lines(Path(together.pop("generations")))
        assert alone | {"seconds": 0} == together | {"seconds": 0}
    assert len(list((tmp_path / "two").iterdir())) == 3


def test_own_functions_and_dynamic_sampling_on_two_processes(workshop, tmp_path):
    mine, recipe = write_examples(tmp_path), workshop / "recipe.yaml"
    (tmp_path / "rare.py").write_text("def rare(completions, **_): return [text[:1] == '1' for text in completions]")
    on_policy = ["objective={group_size: 3}", "training.extra.optim=sgd", "training.learning_rate=1"]
    own = [*on_policy, f"objective.name={mine}:reinforce", f"sampling.order={mine}:leftmost"]
    dynamic = [STEADY, f"rewards=[{tmp_path}/rare.py:rare]", "estimator=trajectory", "objective.dynamic_sampling=true"]
    dynamic += ["objective.loss_type=dapo", "objective.scale_rewards=batch", "objective.top_entropy_quantile=0.5"]
    bonus = [*on_policy, f"objective.name={mine}:with_bonus", IDLE_RANK]
    runs = [
        ("own", [*own, "training.gradient_accumulation_steps=2"]),
        ("bonus", bonus),
        ("dynamic", dynamic),
        ("resumed", [*dynamic, "training.max_steps=1"]),
        ("resumed", dynamic),
    ]
    continue_runs(
        2, [[recipe, f"training.output_dir={tmp_path / name}", "data.eval=null", *each] for name, each in runs]
    )

    assert_same_run(tmp_path / "resumed", tmp_path / "dynamic")
    assert metrics(tmp_path / "dynamic")[0]["sampling_rounds"] > 1
    for name, alone in {
        "own": [*on_policy, "sampling.order=left_to_right"],
        "bonus": bonus,
        "dynamic": dynamic,
    }.items():
        one = train(workshop, tmp_path / f"{name}-alone", "data.eval=null", *alone)
        torch.testing.assert_close(weights(tmp_path / name / "final"), weights(one / "final"), atol=2e-5, rtol=0)
        if name != "own":
            assert metrics(tmp_path / name) == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in metrics(one)]


def test_under_sharded_weights_a_respond_that_fails_on_one_rank_stops_all_with_its_row(workshop, tmp_path, zero3):
    settings = [text.format(workshop=workshop, zero3=zero3) for text in (*TURNS, ZERO3, SHARDED, "data.eval=null")]
    process = launch(workshop, tmp_path, *settings, "training.max_steps=99", "--processes=2", env={"BROKEN_ROW": "314"})
    _, errors = finish(process, 1)
    assert "turns.respond (echo) failed: KeyError: 'boom'. The row: {'prompt': '314'" in errors
    assert "Traceback" not in errors


def test_under_zero3_a_loss_that_fails_on_one_rank_stops_all_and_saves(workshop, tmp_path, zero3):
    (tmp_path / "late.py").write_text(
        "import os\n"
        "calls = []\n"
        "def late(batch):\n"
        "    calls.append(1)\n"
        "    assert os.environ['RANK'] == '0' or len(calls) < 5, 'no luck'\n"
        "    return batch.new.sum_by_plan(batch.new.entropies)\n"
    )
    settings = [f"objective.name={tmp_path}/late.py:late", f"training.deepspeed={zero3}", "training.save_steps=100"]
    settings += ["training.gradient_accumulation_steps=2", "--processes=2"]
    _, errors = finish(launch(workshop, tmp_path / "run", *settings), 1)
    assert "late.py:late raised AssertionError in late.py, line 5: no luck" in errors
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-2"]


def test_bfloat16_under_zero_keeps_updates_below_its_resolution(workshop, tmp_path):
    settings = ["model.dtype=bfloat16", "training.deepspeed=zero2", "training.learning_rate=1e-7"]
    finish(launch(workshop, tmp_path, *settings))
    states = [next(tmp_path.glob(f"checkpoint-{step}/*/*optim_states.pt")) for step in (1, 4)]
    first, last = (
        torch.load(path, weights_only=False)["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]
        for path in states
    )
    assert (first != last).float().mean() > 0.5
    assert torch.allclose(first, last, atol=1e-6)


@pytest.mark.parametrize(("processes", "spread"), [(1, TURNS), (2, [*TURNS, AHEAD, ZERO3])], ids=["one", "zero3-ahead"])
def test_killed_runs_of_several_turns_resume_bit_for_bit(workshop, tmp_path, zero3, processes, spread):
    arguments = ["training.max_steps=14", "training.save_steps=3"]
    arguments += [text.format(workshop=workshop, zero3=zero3) for text in spread]
    folder, rng = tmp_path / "broken", random.Random(0)
    for in_save in (False, True):
        process = launch(workshop, folder, *arguments, f"--processes={processes}", "--resume")
        steps = logged_steps(folder) + rng.randint(2, 5) + 3 * (not in_save)
        wait_for(lambda steps=steps: logged_steps(folder) >= steps, process)
        everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        if in_save:
            wait_for(lambda: any(folder.glob(".saving/*/*")), process)
            for each in reversed(everyone):
                each.kill()
        else:
            time.sleep(rng.uniform(0, 0.05))
            process.kill()  # the launcher alone, where there is one
        assert_gone(everyone)
        process.communicate()
        assert not (folder / "final").exists()
    both = (folder, tmp_path / "unbroken")
    continue_runs(processes, [[workshop / "recipe.yaml", f"training.output_dir={each}", *arguments] for each in both])
    assert_same_run(*both)
    assert {len(sample["completion"]) for sample in lines(folder / "samples.jsonl")} == {1, 3, 5}


@pytest.mark.parametrize(("fault", "message"), [("raise", "boom"), ("SIGKILL", "Process 1 was killed by SIGKILL")])
def test_trouble_on_one_rank_ends_all_with_its_cause(workshop, tmp_path, fault, message):
    process = launch(workshop, tmp_path, faulty(workshop, 2, fault), "training.save_steps=100", "--processes=2")
    wait_for(lambda: logged_steps(tmp_path), process)
    workers = psutil.Process(process.pid).children(recursive=True)
    _, errors = finish(process, 1)
    assert message in errors
    assert "Traceback" not in errors
    assert_gone(workers)
    assert len(list(tmp_path.glob("checkpoint-*"))) == (fault != "SIGKILL")


def test_ctrl_c_at_the_launcher_saves_then_stops(workshop, tmp_path):
    process = launch(workshop, tmp_path, "training.max_steps=9999", "training.save_steps=9999", "--processes=2")
    wait_for(lambda: logged_steps(tmp_path) > 2, process)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    step = metrics(tmp_path)[-1]["step"]
    assert (tmp_path / f"checkpoint-{step}").exists()
    train(workshop, tmp_path, f"training.max_steps={step + 1}", resume=True)
    assert [line["step"] for line in metrics(tmp_path)] == list(range(step + 2))


def test_episodes_cross_ranks_only_to_even_out_an_update_and_the_ddp_keys_take_effect(workshop, tmp_path):
    command = [sys.executable, Path(__file__).with_name("ddp_rank.py"), workshop / "block_causal", tmp_path]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", LAUNCH_FOLDER: str(tmp_path)}
    workers = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    for worker in workers:
        finish(worker)
    for rank in "01":
        seen = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert (seen["timeout"], seen["bucket_mb"], seen["finds_unused"]) == (777, 3, True)
        # Twenty times the tokens, sampled, graded and saved between two updates, and only some counts take a byte more.
        assert 0 < seen["bytes"]["200"] <= seen["bytes"]["10"] + 32
        assert seen["scored"] == [2, 2]
    assert {path.name for path in tmp_path.glob("200/checkpoint-1/episodes*")} == {"episodes-0.pt", "episodes-1.pt"}


def test_a_batch_that_two_processes_saved_resumes_on_one(workshop, tmp_path):
    settings = [STEADY, AHEAD]
    finish(launch(workshop, tmp_path / "run", *settings, "training.max_steps=1", "--processes=2"))
    incomplete = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("episodes-1.pt"))
    with pytest.raises(UserError, match=r"episodes-1\.pt"):
        train(workshop, incomplete, *settings, resume=True)
    resumed = train(workshop, tmp_path / "run", *settings, resume=True)
    one = train(workshop, tmp_path / "one", *settings)
    torch.testing.assert_close(weights(resumed / "final"), weights(one / "final"), atol=2e-5, rtol=0)


def test_under_zero_a_gradient_that_is_not_finite_on_one_rank_stops_all_and_saves(workshop, tmp_path):
    # Weights this large are finite, and the gradient that they give is not.
    (tmp_path / "huge.py").write_text(
        "import os\n"
        "calls = []\n"
        "def views(response, rng):\n"
        "    calls.append(1)\n"
        "    huge = os.environ['RANK'] == '1' and len(calls) > 3\n"
        "    return [response.view(response.blocks[0], 1e30 if huge else 1.0)]\n"
    )
    settings = [f"estimator={tmp_path}/huge.py:views", "training.deepspeed=zero2", "training.save_steps=100"]
    settings += ["training.extra={ddp_bucket_cap_mb: 1, ddp_timeout: 200}"]
    _, errors = finish(launch(workshop, tmp_path / "run", *settings, "--processes=2"), 1)
    assert "not finite in step 3" in errors
    assert errors.count("no effect under DeepSpeed: ddp_bucket_cap_mb.") == 1
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run/checkpoint-2").values())


def test_a_deepspeed_trainer_whose_step_failed_refuses_to_go_on(tmp_path):
    program = f"""
from runs import trainer_for
trainer = trainer_for({str(tmp_path)!r}, deepspeed="zero2")
trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * float("nan"))
for _ in range(2):
    try:
        trainer.train(resume_from_checkpoint=True)
    except ValueError as error:
        print(error)
"""
    tests = Path(__file__).parent.parent
    output = subprocess.run(
        [sys.executable, "-c", program], cwd=tests, capture_output=True, text=True, check=True
    ).stdout
    assert output.index("not finite in step 1") < output.index("Resume with a new trainer")
