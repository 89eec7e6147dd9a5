"""What the sampler asks of a device, counted on the stand-in."""

import json

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from layouts import write_checkpoint
from oracles import PROMPTS, make_model
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.models.checkpoints.backbone import stock_config
from rl_dlm.models.checkpoints.shapes import SHAPES
from rl_dlm.models.tiny import MASK, tiny_tokenizer
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report

CASES = [("block_causal", "exact"), ("block_causal_shifted", "exact"), ("bidirectional", "exact")]
CASES += [("bidirectional", "prefix"), ("bidirectional_shifted", "dual")]


@pytest.mark.parametrize("order", ["tempered", "random"])
@pytest.mark.parametrize(("kind", "cache"), CASES)
def test_four_times_the_steps_add_no_host_wait_or_blocking_upload(stand_in, kind, cache, order):
    model = make_model(kind, block_size=8).to(stand_in.DEVICE)
    # Stop tokens are looked for, but none is drawn, so that both runs decode the same blocks.
    model.spec = model.spec.model_copy(update={"stop_ids": (model.spec.mask_id + 100,)})
    counted = []
    for steps in (2, 8):
        config = SamplingConfig(max_new_tokens=16, steps_per_block=steps, cache=cache, order=order, batch_size=6)
        with stand_in.counting() as counts:
            generate(model, PROMPTS, config, samples=2)
        counted.append(counts)
    few, many = counted
    assert many.launches.total() > 2 * few.launches.total()
    assert many.syncs == few.syncs
    assert not many.uploads


def test_sdar_8b_takes_800_operations_a_pass_and_8000_to_score_a_completion(stand_in, tmp_path, report):
    """Every layer but the last adds the same operations, so two shallow models give the count at 36."""
    from count_operations import count

    counted = []
    for layers in (1, 2):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 2, "vocab_size": 16}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": layers}
        backbone = AutoModelForCausalLM.from_config(stock_config(SHAPES["SDAR-8B"][0] | sizes))
        for each in (backbone, tiny_tokenizer()):
            each.save_pretrained(tmp_path / str(layers))
        section = {"attention": "block_causal", "block_size": 4, "logit_shift": False, "mask_token": MASK}
        counted.append(count(model := {"name": str(tmp_path / str(layers))} | section))
    whole = {name: one + 35 * (counted[1][name] - one) for name, one in counted[0].items()}
    report(f"Operations at SDAR-8B's depth: {whole}.")
    assert whole["denoising_pass"] <= 800 and whole["scoring"] <= 8000
    settings = [f"model={json.dumps(model)}", f"data={{train: {tmp_path}/rows.csv}}", "rewards=[format]"]
    settings += ["training.deepspeed=null", "training.eval_steps=null", "training.positions_per_pass=4096"]
    (tmp_path / "rows.csv").write_text("prompt\n" + "0" * 128)
    recipe = load_recipe("sdar-math", [*settings, f"training.output_dir={tmp_path}/run", "training.max_steps=2"])
    dry = dry_run_report(resolve(recipe, "train"), "train")["operations"]
    assert [dry["rollout"], dry["update"]] == pytest.approx(list(counted[1].values()), rel=0.2)


def stop_at_random(model):
    """Gives rows unequal lengths, as a trained model's have."""
    model.spec = model.spec.model_copy(update={"stop_ids": tuple(range(97, 103))})


@pytest.mark.parametrize(
    ("family", "cache"), [("sdar", "exact"), ("llada", "exact"), ("llada", "prefix"), ("dream", "dual")]
)
def test_attention_shapes_stop_growing_on_gsm8k(stand_in, shared, tmp_path, report, family, cache):
    """The tokenizer has a token for each byte, so lengths vary four times as much as a real one's."""
    model = load_model(write_checkpoint(family, tmp_path), device=stand_in.DEVICE, block_size=8)
    stop_at_random(model)
    lines = (shared / "data/gsm8k/train.jsonl").read_text().splitlines()
    # The order changes no shape, only the batch in which rows first stop early enough to meet a smaller bucket.
    config = SamplingConfig(max_new_tokens=16, steps_per_block=2, order="confidence", cache=cache, batch_size=8)
    totals = []
    with stand_in.counting() as counts:
        for batch in np.split(np.array(lines[:48]), 8):
            generate(model, [json.loads(line)["question"] for line in batch], config, samples=2)
            totals.append(len(counts.attention))
    report(f"Attention shapes after each batch of GSM8K prompts, {family} with cache {cache}: {totals}.")
    assert totals[-1] < 40
    assert totals[-1] == totals[-3]
