import numpy as np
import pytest
import torch

from oracles import MASK, PROMPTS, STOP, Plain, make_model
from rl_dlm import SamplingConfig, generate
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.multi_block.sampler import MultiBlockSampler

KINDS = ["block_causal", "block_causal_shifted", "block_causal_from_prompt_end"]


def config(fill=0.3, temperature=0, order="confidence", stop=True, **buffer):
    settings = {"temperature": temperature, "order": order, "stop_at_eos": stop}
    return SamplingConfig(max_new_tokens=13, threshold=fill, multi_block=buffer, batch_size=3, **settings)


@torch.no_grad()
def plain_multi_block(model, prompt, sampling):
    """The paper's loop on lists, with no cache, and with random tokens in the dummy slots."""
    plain, buffer, rng = Plain(model), sampling.multi_block, np.random.default_rng(0)
    length = next(
        n for n in range(13, 20) if plain.block_of(prompt, len(prompt) + n) > plain.block_of(prompt, len(prompt) + 12)
    )
    blocks, ids = plain.blocks(prompt, length), prompt + [MASK] * length
    cached, final, passes, opened = 0, 0, 0, int(len(blocks[0]) < plain.size)
    stability, emptied, editing = 1, {}, buffer.edit_threshold is not None

    def progress(number):
        return 1 - sum(ids[i] == MASK for i in blocks[number]) / plain.size

    def has_stop(count):
        return sampling.stop_at_eos and any(ids[i] == STOP for block in blocks[:count] for i in block)

    while final < len(blocks) and not has_stop(final):
        free = not has_stop(opened) and stability >= buffer.stable_threshold
        if buffer.add_threshold is None:
            opened = min(len(blocks), max(opened, final + (buffer.slots if free else 1)))
        else:
            wanted = opened == cached or (free and progress(opened - 1) >= buffer.add_threshold)
            opened += wanted and opened < len(blocks) and opened - cached < buffer.slots
        seen = ids[: blocks[opened - 1][-1] + 1]
        confidence, pick = plain.log_probs(prompt, seen + rng.integers(10, size=plain.size).tolist()).exp().max(-1)
        cached, passes = final, passes + 1
        before, ready = [progress(number) for number in range(opened)], {}
        for number in range(final, opened):
            masked, filled = ([i for i in blocks[number] if (ids[i] == MASK) == flag] for flag in (True, False))
            starts = model.spec.logit_shift and number == final
            forced = [i for i in masked if starts and plain.block_of(prompt, i - 1) != plain.block_of(prompt, i)]
            chosen = [i for i in masked if confidence[i] > sampling.threshold or i in forced]
            if masked and not chosen and (editing or number == final or before[number - 1] >= buffer.semi_threshold):
                chosen = [max(masked, key=lambda i: confidence[i])]
            differing = [i for i in filled if editing and pick[i] != ids[i]]
            stability = 1 - len(differing) / max(1, len(filled))
            chosen += [i for i in differing if confidence[i] > buffer.edit_threshold]
            for i in chosen:
                ids[i] = int(pick[i])
            if progress(number) == 1:
                ready[number] = not editing or not chosen or passes - emptied.setdefault(number, passes) >= 16
        while ready.get(final) and not has_stop(final):
            final += 1
    return ids[len(prompt) : blocks[final - 1][-1] + 1], passes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", range(6))
@pytest.mark.parametrize("always_full", [False, True])
def test_batched_cached_decoding_equals_the_plain_loop(kind, case, always_full):
    rng, model = np.random.default_rng(case), make_model(kind, seed=case)
    editing = {"edit_threshold": rng.choice([0, 0.3]), "stable_threshold": rng.choice([0, 0.5])} if case % 2 else {}
    thresholds = {"add_threshold": rng.choice([0, 0.1, 0.5]), "semi_threshold": rng.choice([0.25, 0.9])}
    thresholds |= {"add_threshold": None} if always_full else {}
    sampling = config(rng.choice([0.25, 0.4, 1]), stop=case < 4, slots=2 + case % 3, **thresholds, **editing)
    for prompt, rollout in zip(PROMPTS, generate(model, PROMPTS, sampling), strict=True):
        assert (rollout.response_ids, rollout.passes) == plain_multi_block(model, prompt, sampling)
        assert rollout.prompt_ids == prompt


@pytest.mark.parametrize("kind", [*KINDS, "first_token_apart"])
def test_one_slot_is_single_block_decoding_and_a_second_saves_its_store_passes(kind):
    model = make_model(kind)
    one, two = (generate(model, PROMPTS, config(stop=False, slots=slots, add_threshold=1)) for slots in (1, 2))
    for prompt, slow, fast in zip(PROMPTS, one, two, strict=True):
        response, steps = Plain(model).greedy(prompt, 13, 4, threshold=0.3, stop=False)
        assert slow.response_ids == fast.response_ids == response
        assert fast.passes == max(steps) + 1 == slow.passes - (len(Plain(model).blocks(prompt, len(response))) - 1)


def test_only_a_buffer_that_is_always_full_gains_more_than_a_block_a_pass():
    model, prompt = make_model("block_causal_from_prompt_end"), PROMPTS[:1]
    passes = [generate(model, prompt, config(0, stop=False, slots=3, add_threshold=add))[0].passes for add in (0, None)]
    assert passes == [4, 2]  # for four blocks, with every token above the threshold


def test_stored_keys_and_values_are_those_of_the_final_text(monkeypatch):
    model, finish, seen = make_model(), MultiBlockSampler._finish, []

    def spy(self, batch, rows):
        seen.append((torch.cat(batch.cache.read(1, 1, 20)), int(batch.progress["cached"][0])))
        return finish(self, batch, rows)

    monkeypatch.setattr(MultiBlockSampler, "_finish", spy)
    (rollout,) = generate(model, PROMPTS[2:3], config(stop=False, slots=2, add_threshold=0.5, edit_threshold=0.2))
    ((stored, cached),) = seen
    ids, blocks = torch.tensor([rollout.prompt_ids + rollout.response_ids]), torch.arange(20) // 4
    hidden = (blocks[None, :] > blocks[:, None])[None, None] * -1e30
    layer = Plain(model).backbone(ids, attention_mask=hidden, use_cache=True).past_key_values.layers[1]
    assert cached >= 12
    torch.testing.assert_close(stored[:, :, :cached], torch.cat([layer.keys, layer.values])[:, :, :cached])


@pytest.mark.parametrize("kind", [*KINDS, "first_token_apart"])
@pytest.mark.parametrize("order", ["top_probability", "random"])
@pytest.mark.parametrize(("fill", "add"), [(0.35, 0.1), (0.35, None), (None, None)])
def test_a_replay_reproduces_the_rollouts_log_probabilities(kind, order, fill, add):
    model, sampling = make_model(kind), config(fill, 0.8, order, slots=3, add_threshold=add, semi_threshold=0.25)
    rollouts = generate(model, PROMPTS, sampling, samples=2)
    responses = [Response.from_rollout(model.spec, rollout) for rollout in rollouts]
    plans = plan_group(EstimatorConfig(name="trajectory"), responses, (0, 0, 0))
    scores = Scorer(model, 0.8)(plans)
    assert any(len(view.ids) > 4 for plan in plans for view in plan.views)
    for row, rollout in zip(scores.sum_by_position(scores.log_probs), rollouts, strict=True):
        assert row[: len(rollout.log_probs)].tolist() == pytest.approx(rollout.log_probs, abs=1e-4)


def test_refusals():
    with pytest.raises(UserError, match="needs a block-causal model"):
        generate(make_model("bidirectional"), PROMPTS, config())
    with pytest.raises(ValueError, match="no use for `steps_per_block`"):
        SamplingConfig(multi_block={}, steps_per_block=2)
    with pytest.raises(ValueError, match="editing mode"):
        config(stable_threshold=0.5)
