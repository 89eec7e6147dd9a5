"""The client against servers that fail, and, under `make test-vllm`, against a real vLLM on the CPU."""

import json
import os
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import peft
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oracles import MASK, STOP, make_model
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.lora import add_lora
from rl_dlm.rollout.vllm.client import VllmSampler
from rl_dlm.rollout.vllm.key import HEADER, key_for
from rl_dlm.rollout.vllm.protocol import shape_of
from rl_dlm.training.backends.base import Backend
from runs import COMMAND, lines, metrics, train, weights

# Aligned, ending mid-block, with a stop token in the tail, and long enough for the prefix cache.
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2], [1, 6, 1, 8, 0, STOP, 3], [1, 4, 1, 4, 2] * 8 + [7]]
ON_THE_CPU = {
    **{"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"},
    **{"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "HF_HUB_OFFLINE": "1"},
}
OPTIONS = ["--enforce-eager", "--dtype=float32", "--max-model-len=384", "--max-num-seqs=8", "--block-size=32"]
OPTIONS += ["--distributed-executor-backend=uni", '--kernel-config={"enable_jit_warmup": false}']
real = pytest.mark.skipif("RL_DLM_TEST_VLLM" not in os.environ, reason="needs `make test-vllm`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(
    scope="module", params=[("qwen3", False), ("llama", True), ("qwen2", True)], ids=["sdar", "llama", "qwen2"]
)
def served(request, tmp_path_factory):
    kind, shift = request.param
    folder, port, plain = tmp_path_factory.mktemp(kind), free_port(), make_model()
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(kind, vocab_size=13, num_hidden_layers=2, head_dim=64, initializer_range=0.1, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = AutoModelForCausalLM.from_config(config)
    spec = plain.spec.model_copy(update={"logit_shift": shift, "first_token_from_prefix": kind == "qwen2"})
    save_model(DiffusionLM(backbone, plain.tokenizer, spec), folder / "model")
    export_model(str(folder / "model"), folder / "served", vllm=True)
    server = Server(folder, port)
    try:
        server.start()
        yield folder / "served", f"http://127.0.0.1:{port}", server
    finally:
        server.kill()


class Server:
    def __init__(self, folder, port):
        self.log, self.process = folder / "log.txt", None
        self.command = [
            *COMMAND,
            "serve",
            folder / "served",
            f"--port={port}",
            f"--vllm={os.environ['RL_DLM_TEST_VLLM']}",
        ]

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self.command, "--", *OPTIONS], env=os.environ | ON_THE_CPU, stdout=log, stderr=log
            )
        while "Application startup complete" not in (text := self.log.read_text()):
            assert self.process.poll() is None, text
            time.sleep(0.5)

    def kill(self):
        for process in psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else ():
            process.kill()
        self.process.kill()
        self.process.wait()


def assert_same_rollouts(model, url, prompts, **settings):
    settings = {"max_new_tokens": 10, "temperature": 0} | settings
    builtin = generate(model, prompts, SamplingConfig(**settings))
    remote = generate(model, prompts, SamplingConfig(**settings, engine="vllm", vllm={"url": url, "retries": 0}))
    for ours, theirs in zip(builtin, remote, strict=True):
        assert (theirs.response_ids, theirs.reveal_steps, theirs.text) == (
            ours.response_ids,
            ours.reveal_steps,
            ours.text,
        )
        assert theirs.log_probs == pytest.approx(ours.log_probs, abs=1e-3)
    return [rollout.response_ids for rollout in builtin]


@real
def test_the_same_tokens_alone_in_a_batch_and_after_a_weight_update(served):
    model, url, seen = load_model(served[0]), served[1], []
    for updated in (False, True):
        if updated:
            add_lora(model, peft.LoraConfig(r=2, init_lora_weights=False))
        for prompt in PROMPTS[:2]:
            assert_same_rollouts(model, url, [prompt], stop_at_eos=False)
        seen.append(assert_same_rollouts(model, url, [*PROMPTS, PROMPTS[3]], steps_per_block=3, batch_size=3))
    assert seen[0] != seen[1]
    assert_same_rollouts(model, url, PROMPTS, temperature=0.8, order="random", steps_per_block=2, top_k=6)
    assert_same_rollouts(model, url, PROMPTS, temperature=1, order="entropy", threshold=0.3, top_p=0.9)
    whole, cut = (
        assert_same_rollouts(model, url, PROMPTS, temperature=1, max_new_tokens=40, stop_at_eos=False, stop=stop)
        for stop in (None, ["12", "7", "99"])
    )
    assert sum(map(len, cut)) < sum(map(len, whole))


@real
def test_a_plain_completion_request_and_a_refused_one(served):
    model, url = load_model(served[0]), served[1]
    expected = generate(
        model, ["27182"], SamplingConfig(max_new_tokens=6, temperature=0, engine="vllm", vllm={"url": url})
    )

    def complete(key=key_for(url), **more):  # noqa: B008
        body = json.dumps(
            {"prompt": "27182", "max_tokens": 6, "temperature": 0, "return_token_ids": True} | more
        ).encode()
        headers = {"Content-Type": "application/json", HEADER: key}
        request = urllib.request.Request(f"{url}/v1/completions", body, headers)
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=100))[
            "choices"
        ][0]

    for mistake in ({"prompt": "27"}, {"vllm_xargs": {"rl_dlm": '{"order": "best"}'}}):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            complete(**mistake)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        complete(key="")
    assert complete()["token_ids"] == expected[0].completion_ids


@real
def test_weights_that_change_under_a_batch_are_detected(served, monkeypatch):
    model, complete = load_model(served[0]), VllmSampler._complete

    def after_another_runs_update(self, *arguments):
        self._call("load", str(served[0]), "another run")
        complete(self, *arguments)

    monkeypatch.setattr(VllmSampler, "_complete", after_another_runs_update)
    with pytest.raises(UserError, match="did not come from the weights"):
        generate(
            model, PROMPTS[:1], SamplingConfig(max_new_tokens=4, engine="vllm", vllm={"url": served[1], "retries": 0})
        )


@real
def test_three_grpo_steps_equal_the_built_in_engines(served, workshop, tmp_path):
    settings = [f"model.name={served[0]}", "data.template='0000{prompt}'", "data.eval=null", "training.max_steps=3"]
    settings += ["objective.updates_per_batch=1", "estimator=trajectory", "training.extra.adam_epsilon=1e-4"]
    builtin = train(workshop, tmp_path / "builtin", *settings)
    remote = train(workshop, tmp_path / "vllm", *settings, "sampling.engine=vllm", f"sampling.vllm.url={served[1]}")
    assert [line["reward"] for line in metrics(remote)] == [line["reward"] for line in metrics(builtin)]
    torch.testing.assert_close(weights(remote / "final"), weights(builtin / "final"))


@real
@pytest.mark.parametrize("ahead", [0, 1])
def test_episodes_of_several_turns_equal_the_built_in_engines(served, workshop, tmp_path, ahead):
    settings = [f"model.name={served[0]}", "data.template='0000{prompt}'", "data.eval=null", "training.max_steps=2"]
    settings += ["objective.updates_per_batch=1", f"training.batches_ahead={ahead}", "training.extra.adam_epsilon=1e-4"]
    settings += [f"turns={{respond: '{workshop}/rewards.py:echo', max_turns: 4}}", "sampling.max_new_tokens=70"]
    settings += [f"rewards=[{workshop}/rewards.py:said]", "sampling.stop_at_eos=false", "sampling.stop=['12', '99']"]
    builtin = train(workshop, tmp_path / "builtin", *settings)
    remote = train(workshop, tmp_path / "vllm", *settings, "sampling.engine=vllm", f"sampling.vllm.url={served[1]}")
    ours, theirs = ([sample["completion"] for sample in lines(run / "samples.jsonl")] for run in (builtin, remote))
    assert theirs == ours and max(map(len, ours)) == 7
    assert max(line["sampler_gap"] for line in metrics(remote)) < 1e-3
    torch.testing.assert_close(weights(remote / "final"), weights(builtin / "final"), atol=2e-5, rtol=0)


@real
def test_sampling_ahead_equals_the_built_in_engines_also_if_the_server_is_killed(
    served, workshop, tmp_path, monkeypatch, caplog
):
    (folder, url, server), complete, requests = served, VllmSampler._complete, count()
    settings = [f"model.name={folder}", "data.template='0000{prompt}'", "data.eval=null", "training.max_steps=3"]
    settings += ["objective.updates_per_batch=1", "training.batches_ahead=1", "training.extra.adam_epsilon=1e-4"]
    builtin = train(workshop, tmp_path / "builtin", *settings)

    def killed_in_the_third_batch(self, *arguments):
        if next(requests) == 22 and "qwen3" in str(folder):  # one restart is enough, since a start takes a minute
            assert threading.current_thread() is not threading.main_thread()
            server.kill()
            threading.Thread(target=server.start).start()
        complete(self, *arguments)

    monkeypatch.setattr(VllmSampler, "_complete", killed_in_the_third_batch)
    remote = train(
        workshop, tmp_path / "vllm", *settings, "sampling.engine=vllm", f"sampling.vllm={{url: '{url}', retries: 7}}"
    )
    assert ("Trying again" in caplog.text) == ("qwen3" in str(folder))
    assert [line["reward"] for line in metrics(remote)] == [line["reward"] for line in metrics(builtin)]
    torch.testing.assert_close(weights(remote / "final"), weights(builtin / "final"))


@contextmanager
def failing_server(model, fault, healthy_batches):
    """A mock that answers with fixed rollouts for some batches, and then fails."""
    state = {"loads": 0, "faults": 0}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            method, result = body.get("method"), None
            if method == "rl_dlm_describe":
                result = {
                    "spec": model.spec.model_dump(),
                    "shape": shape_of(model.backbone.config),
                    "max_model_len": 99,
                }
            elif method == "rl_dlm_load":
                state.update(loads=state["loads"] + 1, version=body["args"][1])
            elif method == "rl_dlm_collect":
                broken = state["loads"] > healthy_batches
                state["faults"] += broken
                if broken and fault != "restarted":
                    return time.sleep(0.6 * (fault == "slow"))
                record = {
                    "steps": [0],
                    "log_probs": [-1],
                    "entropies": [1],
                    "passes": 1,
                    "versions": [None if broken else state["version"]],
                }
                result = [record | {"ids": [index % MASK]} for index in range(len(body["args"]))]
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(json.dumps({"results": [result]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", state
        server.shutdown()


@pytest.mark.parametrize("fault", ["down", "slow", "restarted"])
def test_a_failing_server_gives_bounded_retries_then_a_checkpoint(workshop, tmp_path, fault):
    with failing_server(make_model(), fault, healthy_batches=1) as (url, state):
        server = f"sampling.vllm={{url: '{url}', retries: 2, pause: 0.2, timeout: {0.5 if fault == 'slow' else 60}}}"
        settings = ["data.template='0000{prompt}'", "data.eval=null", "training.save_steps=99", "sampling.batch_size=1"]
        with pytest.raises(UserError, match=r"(?s)failed 3 times.*checkpoint-2"):
            train(workshop, tmp_path, "sampling.engine=vllm", server, *settings)
    assert state["faults"] == 3
    assert (tmp_path / "checkpoint-2").is_dir()


def test_a_server_samples_during_the_update_and_its_failure_loses_no_step(workshop, tmp_path, monkeypatch):
    meeting, complete, backward = threading.Barrier(2, timeout=30), VllmSampler._complete, Backend.backward

    def in_the_third_batch(self, request, *arguments):
        if (request.key[1:], request.sample) == ((3, 0), 0) and not state["faults"]:
            meeting.wait()
        complete(self, request, *arguments)

    def in_the_second_update(self, loss):
        if len(metrics(tmp_path)) == 1:
            meeting.wait()
        backward(self, loss)

    monkeypatch.setattr(VllmSampler, "_complete", in_the_third_batch)
    monkeypatch.setattr(Backend, "backward", in_the_second_update)
    with failing_server(make_model(), "down", healthy_batches=3) as (url, state):
        settings = ["data.template='0000{prompt}'", "data.eval=null", "training.save_steps=99", "sampling.batch_size=1"]
        settings += ["training.batches_ahead=1", "objective.updates_per_batch=1", "sampling.engine=vllm"]
        settings += [f"sampling.vllm={{url: '{url}', retries: 0, weights_dir: {tmp_path}}}"]
        with pytest.raises(UserError, match=r"(?s)failed 1 times.*checkpoint-2"):
            train(workshop, tmp_path, *settings)
    with failing_server(make_model(), "down", healthy_batches=9) as (url, later):
        train(workshop, tmp_path, *settings, f"sampling.vllm.url={url}", resume=True)
    assert ([line["staleness"] for line in metrics(tmp_path)], later["loads"]) == ([0, 1, 1, 1], 2)
    assert not list(tmp_path.glob("rl-dlm-*"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.attention=bidirectional"], "whole canvas"),
        (["model.block_origin=prompt_end"], "prefix cache"),
        (["sampling={engine: vllm, multi_block: {}}"], "different samplers"),
        ([], "longer than a block"),
    ],
)
def test_what_the_engine_cannot_do_is_refused_before_the_run(workshop, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path, "sampling.engine=vllm", *overrides)
    assert not list(tmp_path.iterdir())
