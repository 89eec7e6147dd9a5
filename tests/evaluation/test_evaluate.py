import json
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from oracles import make_model
from rl_dlm.errors import UserError
from rl_dlm.evaluation import text_measures
from rl_dlm.evaluation.evaluate import evaluate, pass_at
from rl_dlm.evaluation.intervals import mean_interval, share_interval
from rl_dlm.recipe.load import load_recipe
from runs import lines, metrics, train


@pytest.mark.parametrize("k", range(1, 6))
def test_pass_at_k_against_enumeration(k):
    verdicts = [True, False, False, True, False]
    assert pass_at(k, verdicts) == pytest.approx(np.mean([any(chosen) for chosen in combinations(verdicts, k)]))


def test_intervals_against_scipy():
    values = [1, 0, 0, 1, 0, 0, 0]
    # Wilson's bounds are the shares from which the observed one lies 1.96 standard errors away.
    assert [abs(2 / 7 - p) / (p * (1 - p) / 7) ** 0.5 for p in share_interval(values)[1:]] == pytest.approx(
        [1.96] * 2, abs=1e-3
    )
    one, two = share_interval([1, 0, 0, 0]), share_interval([1, 1, 0, 0])
    assert share_interval([1, 0.5, 0, 0]) == (0.375, one.low, two.high)
    assert mean_interval(values)[1:] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_eval_repeats_the_trainers_figures_with_a_paired_interval(workshop, tmp_path):
    run = train(workshop, tmp_path / "run")
    base, trained = evaluate(load_recipe(workshop / "recipe.yaml"), tmp_path, [str(run / "final")])
    assert (base["reward"], trained["reward"]) == pytest.approx([metrics(run)[i]["eval/reward"] for i in (0, -1)])
    before, after = ([row["reward"] for row in lines(tmp_path / f"{name}-1.jsonl")] for name in ("base", "trained"))
    paired = stats.ttest_rel(after, before).confidence_interval()
    assert (trained["reward_change_low"], trained["reward_change_high"]) == pytest.approx(tuple(paired))
    assert base["tokens_per_pass"] == pytest.approx(metrics(run)[0]["eval/tokens_per_pass"])


def test_a_sweep_reaches_inner_keys_and_refuses_bad_values_first(workshop, tmp_path):
    recipe = load_recipe(
        workshop / "recipe.yaml", ["sampling={max_new_tokens: 10, stop_at_eos: false, multi_block: {add_threshold: 1}}"]
    )
    one, two = evaluate(recipe, tmp_path, sweep=("multi_block.slots", [1, 2]))
    assert one["passes"] > two["passes"] == pytest.approx(np.mean([11, 10, 13, 12, 11]))
    with pytest.raises(UserError, match="Did you mean 'threshold'"):
        evaluate(recipe, tmp_path / "none", sweep=("treshold", [0.5]))
    assert not (tmp_path / "none").exists()


def test_text_measures_on_worked_examples():
    texts = ["the the cat sat", "the cat", "the cat"]
    assert text_measures.length(texts)["words"] == pytest.approx(8 / 3)
    assert text_measures.repetition(texts) == {"repetition": 1 / 5}
    assert text_measures.distinct(texts) == {
        "distinct_texts": 2 / 3,
        "distinct_1": 3 / 8,
        "distinct_2": 3 / 5,
        "distinct_3": 1,
    }
    assert text_measures.rouge(["cats sat"], ["the cat sat"])["rouge1"] == pytest.approx(0.8)


def test_copying_is_the_share_of_runs_of_eight_words_that_one_training_text_has():
    training = ["x A b c d e f g h i", "j k l m", "n o p q"]
    texts = ["a b  c d e f g h i z", "j k l m n o p q", "a b c"]  # 2 of 3 runs, 0 of 1, and none
    assert text_measures.copying(texts, iter(training)) == {"copying": 2 / 4}
    assert text_measures.copying(texts[2:], training) == {"copying": None}


def test_copying_compares_with_the_training_rows_and_not_the_held_out_ones(workshop, tmp_path, monkeypatch):
    for name in ("seen", "unseen"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": "1", "completion": name}))
    monkeypatch.setattr(text_measures, "copying", lambda texts, training: {"copying": list(training)})
    overrides = ["rewards=[]", f"data={{train: {tmp_path}/seen.jsonl, eval: {tmp_path}/unseen.jsonl}}"]
    recipe = load_recipe(workshop / "recipe.yaml", [*overrides, "eval.measures=[copying]"])
    assert evaluate(recipe, tmp_path)[0]["copying"] == ["seen"]
    (tmp_path / "seen.jsonl").write_text(json.dumps({"prompt": "1"}))
    with pytest.raises(UserError, match="needs a `completion` in the training rows"):
        evaluate(recipe, tmp_path)


def test_measures_need_no_reward_and_perplexity_is_the_judges_own_loss(workshop, tmp_path):
    judge = make_model()
    judge.backbone.set_attn_implementation("eager")
    judge.backbone.save_pretrained(tmp_path / "judge")
    judge.tokenizer.save_pretrained(tmp_path / "judge")
    measures = {
        "measures": ["perplexity", "rouge", "correction", "length"],
        "perplexity_model": str(tmp_path / "judge"),
    }
    overrides = [f"model.name={workshop}/bidirectional", "rewards=[]", f"eval={json.dumps(measures)}"]
    (report,) = evaluate(load_recipe(workshop / "recipe.yaml", overrides), tmp_path)
    texts = [torch.tensor([list(map(int, row["completion"]))]) for row in lines(tmp_path / "base-1.jsonl")]
    losses = [judge.backbone(ids, labels=ids).loss.item() for ids in texts if ids.numel() > 1]
    assert report["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert {"rougeL", "fix_rate", "clean_kept", "words"} < report.keys()
