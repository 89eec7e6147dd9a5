"""`sampling.compile` against the eager step. The stand-in has no compiler, so without a GPU this runs on the CPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from layouts import write_checkpoint
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate, load_model
from rl_dlm.rollout.compiled import _takes_cuda_graphs
from runs import lines, metrics, train, weights


@pytest.mark.parametrize(("kind", "cache"), [("block_causal", "exact"), ("bidirectional", "dual")])
def test_a_compiled_run_samples_what_an_eager_one_does(workshop, tmp_path, device, on_gpu, report, kind, cache):
    """Through several updates, so a CUDA graph that held stale weights or a stale cache would show."""
    place = device if on_gpu else "cpu"
    settings = [f"model={{name: {workshop / kind}, device: '{place}', dtype: float32}}", f"sampling.cache={cache}"]
    settings += ["data.eval=null", "objective.updates_per_batch=1", "training.extra.adam_epsilon=1e-4"]
    if kind == "block_causal":  # its cache is kept between turns, and grows
        settings += [f"turns={{respond: '{workshop}/rewards.py:echo', max_turns: 3}}"]
        settings += [f"rewards=[{workshop}/rewards.py:said]"]
    eager = train(workshop, tmp_path / "eager", *settings)
    compiled = train(workshop, tmp_path / "compiled", *settings, "sampling.compile=true")

    assert not counters["inductor"]["cudagraph_skips"]
    seconds = [line["seconds/rollout"] for line in lines(compiled / "metrics.jsonl")]
    report(f"Compiled against eager, {kind}, on {place}: the first batch took {seconds[0]:.0f} s, with compiling.")
    for name in ("reward", "entropy", "sampler_gap"):
        expected = [line[name] for line in metrics(eager)]
        assert [line[name] for line in metrics(compiled)] == pytest.approx(expected, abs=1e-3)
    completions = [[line["completion"] for line in lines(run / "samples.jsonl")] for run in (compiled, eager)]
    assert completions[0] == completions[1]
    torch.testing.assert_close(weights(compiled / "final"), weights(eager / "final"), atol=2e-4, rtol=0)


def test_a_mixture_of_experts_compiles_whole_and_takes_cuda_graphs_where_it_can(tmp_path, device, on_gpu, report):
    place = device if on_gpu else "cpu"
    model = load_model(write_checkpoint("llada2", tmp_path), device=place, dtype="bfloat16", block_size=4)
    config = SamplingConfig(max_new_tokens=16, order="random", stop_at_eos=False, compile=True)
    counters.clear()
    # A CUDA graph is recorded on its second call, and replayed from the third. A CPU only traces, which is quicker.
    for seed in range(3):
        with torch.compiler.set_stance(force_backend=None if on_gpu else "aot_eager"):
            rollouts = generate(model, ["What is 3 + 4?"], config, samples=4, seed=seed)
    graphs = _takes_cuda_graphs(model)
    report(f"Compiled mixture of experts, on {place}: {'with' if graphs else 'no'} CUDA graphs.")
    assert not counters["inductor"]["cudagraph_skips"] and not counters["graph_break"]
    replayed = estimate_log_likelihood(model, ["What is 3 + 4?"] * 4, rollouts, "trajectory").tolist()
    assert replayed == pytest.approx([sum(rollout.log_probs) for rollout in rollouts], abs=0.5)
