"""`rl-dlm report`, opened in Chromium."""

import base64
import json
import os
import random
import re
import shutil
import subprocess
from html import escape, unescape

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_dlm import Rollout
from rl_dlm.episodes.episode import Episode, Turn
from rl_dlm.episodes.records import sample_record
from runs import lines, train

HOSTILE = "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><!-- &amp; {{7*7}}"


@pytest.fixture(scope="module")
def finished(workshop, tmp_path_factory):
    return train(workshop, tmp_path_factory.mktemp("report") / "run", "training.max_steps=2")


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "<i>run")


def rendered(page):
    """The document once its script has run, without the scripts."""
    browser = os.environ.get("RL_DLM_TEST_BROWSER")
    assert browser, "run `make test-browser`, which finds or fetches a browser"
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={page.parent / 'profile'}"]
    command = [browser, *flags, *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return document.partition('<script id="data"')[0]


def embedded(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page.read_text(), re.DOTALL)[1])


@pytest.mark.browser
def test_ten_thousand_samples_open_in_a_browser_and_markup_stays_text(cli, run):
    real = lines(run / "samples.jsonl")
    denoising = {"tokens": [HOSTILE[:9], HOSTILE[9:], "\x1b[2J"], "reveal_steps": [4, 0, 2]}
    hostile = real[0] | {"step": 3, "prompt": HOSTILE, "note": HOSTILE, "split": HOSTILE, HOSTILE: HOSTILE}
    samples = [real[index % len(real)] for index in range(9998)]
    samples += [hostile | {"denoising": denoising, "rewards": {HOSTILE: 1, "b": None}}]
    samples += [hostile | {"denoising": None, "completion": HOSTILE, "reward": None}]
    chat = [{"role": "assistant", "content": ""}, {"role": "tool", "name": HOSTILE, "content": HOSTILE}] * 2
    samples[0] = hostile | {"step": 2.5, "completion": chat[:3], "denoising": [denoising, None]}
    (run / "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples) + '{"step": 4, "spl')
    with (run / "recipe.yaml").open("a") as recipe:
        recipe.write(f"note: {HOSTILE.partition('<img')[0]}\n")
    cli("report", run)

    page = rendered(run / "report.html")
    assert "<title>&lt;i&gt;run: rl-dlm report</title>" in page
    assert "1 to 50 of 10,000" in page
    assert (page.count("<article>"), page.count("<img"), page.count("<script")) == (50, 2, 0)
    shaded, plain = re.findall('<pre class="completion">(.*?)</pre>', page)[:2]
    spans = re.findall(r'<span title="denoising step (\d+)" style="--late: (\d+)%;">(.*?)</span>', shaded)
    assert [(step, late, unescape(text)) for step, late, text in spans] == [
        ("5", "100", HOSTILE[:9]),
        ("1", "0", HOSTILE[9:]),
        ("3", "50", r"\x1b[2J"),
    ]
    assert plain == escape(HOSTILE, quote=False)
    turns = page.split("<article>")[3]
    assert re.findall('<div class="role">(.*?)</div><pre class="(.*?)">', turns) == [
        ("assistant", "completion"),
        (f"tool {plain}", "result"),
        ("assistant", "completion"),
    ]
    assert f'<pre class="result">{plain}</pre>' in turns and turns.count("denoising step") == 3
    assert plain.partition("&lt;img")[0] in page.partition('id="recipe"')[2]


@pytest.mark.browser
def test_the_page_of_a_fork_shows_its_origin_its_tasks_and_its_health(cli, workshop, tmp_path):
    task = HOSTILE[:45]
    rows = [{"prompt": str(number), "kind": [task, "plain"][number % 2]} for number in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = [f"data={{train: {tmp_path}/rows.jsonl, eval: {tmp_path}/rows.jsonl, task_column: kind}}"]
    given += ["objective.updates_per_batch=1", "training.max_steps=6"]
    first = train(workshop, tmp_path / "<b>first", *given)
    fork = train(workshop, tmp_path / "fork", *given, "rewards.0.weight=0", resume_from=first / "checkpoint-2")
    cli("report", fork)

    page, name = rendered(fork / "report.html"), escape(task.replace("/", "%2F"), quote=False)
    assert f"After step 2 it left the run <code>{escape(str(first))}</code>" in page
    assert "rewards.0.weight: 1.0 -&gt; 0.0" in page and "<b>first" not in page and "<script" not in page
    assert re.search('role="alert">At step 5 this run is getting no gradient', page)
    table = [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr>(<td>.*?)</tr>", page)]
    before = lines(first / "metrics.jsonl")[0]["eval/by_task/plain/reward"]
    assert [row[:2] for row in table] == [[name, "9"], ["plain", "9"]] and table[1][2] == f"{before:.3g} to 0"
    assert page.count(f">{name}</option>") == 1 and f"<span>task {name}</span>" in page
    curves = base64.b64decode(re.search('base64,(.*?)"', page)[1]).decode()
    assert "task plain" in curves and "the run that it left" in curves


def test_samples_log_the_step_that_revealed_each_token(cli, run):
    samples = lines(run / "samples.jsonl")
    for sample in samples:
        tokens, steps = sample["denoising"].values()
        assert "".join(tokens) == sample["completion"]
        blocks = [(len(sample["prompt"]) + at) // 4 for at in range(len(steps))]
        assert [block for _, block in sorted(zip(steps, blocks, strict=True))] == blocks
    assert any(steps != sorted(steps) for steps in (sample["denoising"]["reveal_steps"] for sample in samples))

    cli("report", run, "--max-samples", 10, "--output", "few.html")
    assert {sample["step"] for sample in embedded(run.parent / "few.html")["samples"]} == {0, 2}
    assert f"These are 10 of {len(samples)}" in (run.parent / "few.html").read_text()
    assert "ends in .html" in cli("report", run, "--output", run / "samples.jsonl", code=1)
    assert "no run folder" in cli("report", run.parent, code=1)


def test_the_logged_tokens_spell_the_text_also_where_they_split_a_character():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer, generator = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>"), random.Random(0)
    for _ in range(200):
        ids = tokenizer.encode("".join(generator.choices(["a", " ", "é", "漢", "🙂", "<pad>"], k=8)))
        ids = [token for token in ids if generator.random() < 0.9]
        text, steps = tokenizer.decode(ids, skip_special_tokens=True), list(range(len(ids)))
        rollout = Rollout([0], ids, text, True, ids, steps, [0.0] * len(ids), 4, len(ids), 1)
        logged = sample_record(Episode({"prompt": ""}, (0, 0, 0), [Turn(rollout)]), "train", tokenizer)["denoising"]
        assert ("".join(logged["tokens"]), logged["reveal_steps"]) == (text, steps)
