"""What the real clients of W&B and TensorBoard are left with, after a run that was stopped, resumed and forked."""

import json
import os
import shutil
import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from runs import lines, train

HOSTILE = "![x](y.png) <img src=y.png>\n\n# *1* | 2"


def test_tensorboard_has_the_recipe_and_the_samples_as_text_and_each_step_once(workshop, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": HOSTILE}))
    given = ["training.report_to=tensorboard", f"data.eval={tmp_path}/rows.jsonl"]
    run = train(workshop, tmp_path / "run", *given)
    for name in ("checkpoint-3", "checkpoint-4", "final"):
        shutil.rmtree(run / name)
    train(workshop, run, *given, resume=True)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4]
    recipe, samples = (
        markdown_to_safe_html(events.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0])
        for tag in ("recipe", "samples")
    )
    assert unescape(recipe) == f"<pre>{(run / 'recipe.yaml').read_text()}</pre>"
    assert "<img" not in samples and f"<pre>{HOSTILE}</pre>" in unescape(samples)


PROGRAM = """
import sys, wandb
from pathlib import Path
from runs import train
given = [Path(sys.argv[1]), "run", "training.report_to=wandb", "training.extra.hub_token=hf_Abcdefgh12345678"]
train(*given, "training.max_steps=2")
wandb.finish()  # as the end of the process would
train(*given, resume=True)
train(*given, "training.output_dir=fork", resume_from="run/checkpoint-3")
"""


def records_of(folder):
    """Reads the log that `wandb sync` would upload, which is in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 2**15 - at % 2**15) < 7:
            at += room
            continue
        end, kind = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : end], end
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.processes
def test_wandb_has_the_recipe_the_samples_and_one_id_for_a_resumed_run(workshop, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": str(Path(__file__).parents[2])}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, workshop],
        cwd=tmp_path,
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    folders = sorted(tmp_path.glob("wandb/offline-run-*"), key=lambda each: next(each.glob("*.wandb")).stat().st_mtime)
    starts = [list(records_of(folder)) for folder in folders]
    ids = [next(each.run.run_id for each in records if each.HasField("run")) for records in starts]
    assert ids[0] == ids[1] == json.loads((tmp_path / "run/dashboards.json").read_text())["wandb"] != ids[2]
    logged = [[as_dict(each.history.item) for each in records if each.HasField("history")] for records in starts]
    steps = [[row["train/global_step"] for row in rows if "train/loss" in row] for rows in logged]
    assert steps == [[1, 2], [3, 4], [4]]
    config = {key: value for each in starts[2] for key, value in as_dict(each.config.update).items()}
    assert config["recipe"] == yaml.safe_load((tmp_path / "fork/recipe.yaml").read_text())
    assert config["forks"][0]["step"] == 3 and "Abcdefgh" not in str(starts)
    table = json.loads(next(folders[2].glob("files/media/table/samples*")).read_text())
    shown = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert shown == [
        {key: sample.get(key) for key in shown[0]} for sample in lines(tmp_path / "fork/samples.jsonl")[-5:]
    ]
