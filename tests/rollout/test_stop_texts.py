"""`sampling.stop`, against the same rollouts drawn without it."""

import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from oracles import PROMPTS, make_model
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.episodes.episode import Episode, Turn
from rl_dlm.episodes.records import sample_record
from rl_dlm.rollout.sampler import Request, Sampler

STOPS = ["12", "705", "99", "43"]


def through_first(text, stops):
    return next((text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("block_causal", {}),
        ("bidirectional", {"cache": "dual", "stop_at_eos": False}),
        ("block_causal_shifted", {"multi_block": {"slots": 3}, "threshold": 0.2, "stop_at_eos": False}),
    ],
)
def test_a_stop_text_ends_the_completion_and_the_work_with_its_block(kind, settings):
    model, positions, drawn = make_model(kind), [], []
    for stop in (None, STOPS):
        with counting_positions(model) as (body, _):
            drawn.append(generate(model, PROMPTS, SamplingConfig(max_new_tokens=24, stop=stop, **settings), samples=6))
        positions.append(sum(body))
    assert positions[1] < 0.9 * positions[0]
    for whole, cut in zip(*drawn, strict=True):
        if (expected := through_first(whole.text, STOPS)) is None:
            assert (cut.text, cut.response_ids, cut.truncated) == (whole.text, whole.response_ids, whole.truncated)
            continue
        assert (cut.text, cut.truncated, str(cut.completion_ids[-1])) == (expected, False, expected[-1])
        given = len(cut.prompt_ids)
        end = model.spec.block_end(given, 4, given + len(cut.completion_ids) - 1) - given
        assert (cut.response_ids, cut.reveal_steps) == (whole.response_ids[:end], whole.reveal_steps[:end])


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_a_stopped_rollout_is_scored_as_it_was_sampled(kind):
    model = make_model(kind)
    rollouts = generate(model, PROMPTS, SamplingConfig(max_new_tokens=16, stop=STOPS, stop_at_eos=False), samples=3)
    with torch.no_grad():
        scores = estimate_log_likelihood(model, [each.prompt_ids for each in rollouts], rollouts, "trajectory")
    assert any(len(each.response_ids) <= 8 for each in rollouts)
    assert scores.tolist() == pytest.approx([sum(each.log_probs) for each in rollouts], abs=1e-4)


def test_a_stop_text_is_found_across_blocks_inside_a_token_and_among_split_characters():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate([*alphabet, ">a"])}, [(">", "a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder, model, rng, stops = decoders.ByteLevel(), make_model(), random.Random(0), ["</a>", " 🙂漢"]
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    sampler, stopped = Sampler(model, SamplingConfig(stop=stops)), 0
    for _ in range(200):
        text = "".join(rng.choices(["</a", ">", "a", " 🙂", "漢", "<pad>"], k=12))
        ids, expected = model.tokenizer.encode(text), through_first(text.replace("<pad>", ""), stops)
        end = next((end for end in range(4, len(ids) + 4, 4) if sampler.has_stopped(ids[:end], 4)), None)
        assert (end is None) == (expected is None)
        if expected:
            ids = ids[:end]
            rollout = sampler.make_rollout(
                Request([0], 99, (0, 0, 0), 0, None, sampler.config.max_new_tokens, 0), ids, ids, [0.0] * len(ids), 1
            )
            assert rollout.text == expected and end - 4 < len(rollout.completion_ids) <= end
            record = sample_record(Episode({"prompt": ""}, (0, 0, 0), [Turn(rollout)]), "train", model.tokenizer)
            assert "".join(record["denoising"]["tokens"]) == expected
            stopped += 1
    assert stopped > 50
