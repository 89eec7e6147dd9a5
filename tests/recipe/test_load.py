import pytest
import yaml

from rl_dlm.errors import UserError
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve

MINIMAL = "model: {name: owner/model-1.5}\ndata: {task: sudoku}\nrewards: [sudoku]\ntraining:\n  learning_rate: 3e-6\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/r.yaml").write_text(MINIMAL)
    return tmp_path / "recipes/r.yaml"


def test_overrides_reach_sections_lists_and_bare_names(file):
    overrides = ["rewards.0.weight=0.5", "lora.r=4", "eval.sampling.temperature=0", "training.extra.adam_epsilon=1e-6"]
    recipe = load_recipe(file, overrides)
    assert (recipe.rewards[0].name, recipe.rewards[0].weight, recipe.lora.r) == ("sudoku", 0.5, 4)
    assert (recipe.training.learning_rate, recipe.training.extra) == (3e-6, {"adam_epsilon": 1e-6})
    assert recipe.eval.sampling_over(recipe.sampling).temperature == 0
    assert recipe.model.name == "owner/model-1.5"


def test_paths_count_from_the_file_and_in_overrides_from_the_working_folder(file, tmp_path, monkeypatch):
    (file.parent / "base").mkdir()
    file.write_text("model: base\ndata: {train: a.csv}\nrewards: ['mine.py:f']\ntraining: {deepspeed: ds.json}")
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("recipes/r.yaml", ["data.eval=b.csv", "training.output_dir=out"])
    inputs = (recipe.model.name, recipe.data.train, recipe.rewards[0].name, recipe.training.deepspeed)
    assert inputs == tuple(f"{file.parent}/{name}" for name in ("base", "a.csv", "mine.py:f", "ds.json"))
    assert (recipe.data.eval, recipe.training.output_dir) == (f"{tmp_path}/b.csv", "out")

    (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(recipe.resolved()))
    assert load_recipe(tmp_path / "resolved.yaml") == recipe


def test_a_recipe_saved_on_windows_reads_the_same(file):
    expected = load_recipe(file)
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
        assert load_recipe(file) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.lerning_rate=1", "training.lerning_rate: unknown key. Did you mean 'learning_rate'"),
        ("trainig.max_steps=1", "Did you mean 'training'"),
        ("training.group_size=4", "Did you mean 'objective.group_size'"),
        ("rewards.0.wieght=2", "Did you mean 'weight'"),
        ("eval.sampling.temprature=0", "Did you mean 'temperature'"),
        ("sampling.order=best", "sampling.order: unknown order 'best'"),
        ("training.learning_rate=.nan", "finite"),
        ("training.max_steps=0", "greater than 0"),
        ("training.max_steps=true", "a number"),
        ("objective.group_size=1", "must be at least 2"),
        ("sampling={block_size: 4, steps_per_block: 5}", "above block_size"),
        ("sampling.temperature=0", "nothing to explore"),
        ("training.deepspeed=zero4", "no preset"),
        ("training.offload_optimizer=true", "needs deepspeed"),
        ("rewards=[]", "needs a reward"),
        ("rewards.3.weight=1", "no such section or list entry"),
        ("max_steps", "key=value"),
        ("data={task: [}", "not valid YAML"),
    ],
)
def test_mistakes_are_named(file, override, message):
    with pytest.raises(UserError, match=message):
        resolve(load_recipe(file, [override]), "train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no recipe"),
        (MINIMAL + "training: {max_steps: 3}", "line 6: .*training is given twice"),
        (MINIMAL + "\tmax_steps: 3", "line 6"),
        (MINIMAL + "#" * 100_000, "over 100,000 bytes"),
        ("a: &a [*a]", "20 deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)), "10,000 values"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(7),
)
def test_bad_files_are_refused(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(file)


def test_a_misspelt_bundled_name_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'sudoku-tiny'"):
        load_recipe("sudoku_tiny")


def test_an_override_changes_only_the_key_that_it_names(file):
    file.write_text(MINIMAL + "estimator: {shared: true, options: {views: 2, mirrored: true}}")
    with pytest.raises(UserError, match="mirrored: unknown key"):
        load_recipe(file, ["estimator.name=random_block"])
    assert load_recipe(file, ["estimator=random_block"]).estimator.label == "random_block"


def test_a_recipe_goes_over_the_one_that_it_extends_and_each_keeps_its_own_paths(file, tmp_path):
    file.write_text("extends: llada-gsm8k\nrewards: ['mine.py:f']\nestimator: random_block\ndata: {train: a.csv}")
    (tmp_path / "child.yaml").write_text(
        "extends: recipes/r.yaml\nlora: null\nestimator: {shared: true}\ndata: {eval: b.csv}\n"
        "training: {deepspeed: null}\neval: {sampling: {top_k: 2}}"
    )
    overrides = [f"rewards=['{file.parent}/mine.py:f']", f"data.train={file.parent}/a.csv", "lora=null"]
    overrides += [f"data.eval={tmp_path}/b.csv", "estimator={name: random_block, shared: true}"]
    overrides += ["training.deepspeed=null", "eval.sampling.top_k=2"]
    assert load_recipe(tmp_path / "child.yaml") == load_recipe("llada-gsm8k", overrides)


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ("r.yaml", r"in a cycle: \S+r.yaml extends \S+r.yaml\."),
        ("../other.yaml", r"in a cycle: \S+r.yaml extends \S+other.yaml extends \S+r.yaml\."),
        ("llada_gsm8k", r"r.yaml extends 'llada_gsm8k', which is no bundled .* Did you mean 'llada-gsm8k'"),
        ("[a, b]", "takes one path"),
    ],
)
def test_a_cycle_or_a_missing_parent_is_refused(file, tmp_path, parent, message):
    (tmp_path / "other.yaml").write_text("extends: recipes/r.yaml")
    file.write_text(f"extends: {parent}\n{MINIMAL}")
    with pytest.raises(UserError, match=message):
        load_recipe(file)
