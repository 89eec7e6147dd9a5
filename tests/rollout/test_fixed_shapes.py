"""The padded and the compiled step give the rollouts of the plain one."""

import numpy as np
import peft
import pytest
import torch
from torch._dynamo.utils import counters

from oracles import KINDS, PROMPTS, Plain, make_model
from rl_dlm import SamplingConfig, generate
from rl_dlm.errors import UserError
from rl_dlm.rollout import block_sampler, packed_pass
from rl_dlm.rollout.buckets import Buckets
from rl_dlm.rollout.step import denoise
from runs import metrics, trainer_for, weights


def random_prompts(rng, count, longest):
    return [rng.integers(10, size=rng.integers(1, longest + 1)).tolist() for _ in range(count)]


def assert_same(rollouts, expected):
    assert [(r.response_ids, r.reveal_steps, r.passes) for r in rollouts] == [
        (r.response_ids, r.reveal_steps, r.passes) for r in expected
    ]
    assert [r.log_probs for r in rollouts] == [pytest.approx(r.log_probs, abs=2e-4) for r in expected]
    assert [r.entropies for r in rollouts] == [pytest.approx(r.entropies, abs=1e-3) for r in expected]


def test_buckets_hold_their_size_and_are_few():
    buckets, sizes = Buckets(max_rows=64, usual_width=8), np.arange(1, 40_000)
    for name, most_padding in (("tokens", 1 / 8), ("length", 1)):
        rounded = np.array([getattr(buckets, name)(int(size)) for size in sizes])
        assert (rounded >= sizes).all() and (rounded <= np.maximum(sizes + 63, sizes * (1 + most_padding))).all()
    assert len({buckets.length(size) for size in range(1, 2049)}) == 11
    assert {buckets.rows(count) for count in range(1, 65)} == {16, 32, 64}
    assert all(count <= Buckets(most, 8).rows(count) for most in range(1, 20) for count in range(1, most + 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_padding_changes_no_rollout(kind, seed, monkeypatch):
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    size = int(rng.integers(1, 6))
    model, prompts = make_model(kind, size, seed), random_prompts(rng, 4, 40)
    settings = {
        "max_new_tokens": int(rng.integers(1, 20)),
        "batch_size": int(rng.integers(1, 12)),
        "order": str(rng.choice(["confidence", "random", "margin"])),
        "threshold": 0.3 if rng.random() < 0.4 else None,
        "steps_per_block": int(rng.integers(1, size + 1)),
    }
    if kind.startswith("bidirectional"):
        settings["cache"] = ["exact", "prefix", "dual"][seed % 3]
    elif kind not in ("encoder", "causal_prefix") and seed % 3 == 0:
        buffer = {"slots": 3, "edit_threshold": 0.4 if seed else None, "add_threshold": 0.1 if size % 2 else None}
        settings |= {"steps_per_block": None, "multi_block": buffer}
    expected = generate(model, prompts, SamplingConfig(**settings), samples=3)
    monkeypatch.setattr(block_sampler, "NoBuckets", Buckets)
    assert_same(generate(model, prompts, SamplingConfig(**settings), samples=3), expected)


def test_attention_leaves_cudnn_out(monkeypatch):
    seen, stock = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*arguments, **keywords):
        seen.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()))
        return stock(*arguments, **keywords)

    monkeypatch.setattr("rl_dlm.models.attention.scaled_dot_product_attention", spy)
    generate(make_model(), PROMPTS, SamplingConfig(max_new_tokens=4))
    make_model().logits(torch.tensor(PROMPTS[:1]))
    assert set(seen) == {(False, True)}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6}, {"top_k": 3}, {"temperature": 0}])
def test_entropy_is_that_of_the_distribution_drawn_from(settings):
    model, prompt = make_model("bidirectional"), PROMPTS[1]
    (rollout,) = generate(model, [prompt], SamplingConfig(max_new_tokens=3, steps_per_block=1, **settings))
    log_probs = Plain(model).log_probs(prompt, prompt + [model.spec.mask_id] * 3, settings.get("temperature") or 1)
    kept = log_probs[-3:].topk(1 if settings.get("temperature") == 0 else settings.get("top_k", 12)).values
    assert rollout.entropies == pytest.approx(torch.distributions.Categorical(logits=kept).entropy().tolist(), abs=1e-4)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("block_causal_shifted", {"threshold": 0.3}),
        ("bidirectional", {"order": "left_to_right"}),
        ("block_causal", {"threshold": 0.3, "steps_per_block": None, "multi_block": {"add_threshold": None}}),
    ],
)
def test_one_compilation_serves_every_size_and_gives_the_greedy_tokens(kind, settings):
    model, rng, graphs = make_model(kind), np.random.default_rng(0), counters["stats"]["unique_graphs"]
    settings = {"max_new_tokens": 10, "steps_per_block": 2, "temperature": 0, **settings}
    for count, longest, samples in [(5, 9, 2), (1, 3, 1), (3, 70, 1), (9, 300, 3), (4, 60, 16)]:
        prompts = random_prompts(rng, count, longest)
        compiled = generate(model, prompts, SamplingConfig(**settings, compile=True), samples)
        assert_same(compiled, generate(model, prompts, SamplingConfig(**settings), samples))
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert not counters["graph_break"]


@pytest.mark.processes
def test_a_compiled_run_follows_its_updates_without_compiling_again(tmp_path, monkeypatch):
    graphs, addresses, pack = counters["stats"]["unique_graphs"], set(), packed_pass.pack
    settings = {"max_steps": 4, "peft_config": peft.LoraConfig(r=2), "extra": {"adam_epsilon": 1e-4}}
    settings |= {"activation_checkpointing": True, "held_out": True, "prompts_per_step": 5}
    trainer_for(tmp_path / "eager", **settings).train()

    def spy(model, batch, *arguments, **keywords):
        if len(batch.requests) == 20:  # a training batch
            addresses.add(tuple(tensor.data_ptr() for tensor in (*model.parameters(), *batch.cache.keys)))
        return pack(model, batch, *arguments, **keywords)

    monkeypatch.setattr("rl_dlm.rollout.passes.pack", spy)
    trainer_for(tmp_path / "compiled", sampling={"compile": True}, **settings).train()
    assert counters["stats"]["unique_graphs"] == graphs + 2  # one step that samples, and evaluation's greedy one
    assert len(addresses) == 1
    assert max(line.get("sampler_gap", 0) for line in metrics(tmp_path / "compiled")) < 1e-4
    torch.testing.assert_close(weights(tmp_path / "compiled/final"), weights(tmp_path / "eager/final"))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("encoder", {}, "masked LM"),
        ("block_causal", {"multi_block": {"edit_threshold": 0.5}}, "Editing mode"),
        ("block_causal", {"engine": "vllm"}, "vllm"),
    ],
)
def test_what_cannot_compile_is_refused(kind, settings, message):
    with pytest.raises((UserError, ValueError), match=message):
        generate(make_model(kind), PROMPTS, SamplingConfig(compile=True, **settings))


def test_zero3_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Remove sampling\.compile"):
        trainer_for(tmp_path, sampling={"compile": True}, deepspeed="zero3")


@pytest.mark.parametrize(
    ("kind", "cache"), [("block_causal", "exact"), ("bidirectional", "exact"), ("bidirectional", "dual")]
)
def test_a_compiled_step_meets_few_shapes(kind, cache, monkeypatch):
    """On CUDA, each is a graph to record."""
    shapes = set()

    def eager(model, config, body, window, counts, head_rows):
        shapes.add(tuple(each.shape for each in (*body, *window, head_rows) if isinstance(each, torch.Tensor)))
        return denoise(model, config, body, window, counts, head_rows)

    monkeypatch.setattr(block_sampler, "compiled_denoise", eager)
    config = SamplingConfig(max_new_tokens=32, stop_at_eos=False, cache=cache, compile=True)
    generate(make_model(kind, block_size=32), PROMPTS[:4], config, samples=4)
    assert 1 <= len(shapes) <= 6  # in 32 steps or more
