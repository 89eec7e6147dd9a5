"""The rules of docs/architecture.md that a test can hold."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
# By the dotted name under which each is installed.
SOURCES = {
    ".".join(["rl_dlm", *path.relative_to(ROOT).with_suffix("").parts]).replace(
        "rl_dlm.rl_dlm", "rl_dlm"
    ): path.read_text()
    for folder in ("rl_dlm", "rewards", "recipes")
    for path in (ROOT / folder).rglob("*.py")
}
# Each imports only those after it.
LAYERS = [
    *("__main__", "cli", "analysis", "evaluation", "trl", "training", "episodes", "recipe", "runs", "methods"),
    *("objectives", "estimators", "rollout", "models", "data", "rewards", "distributed", "recipes"),
    *("user_functions", "section", "randomness", "logs", "background", "errors", "secrets"),
]
CORE = {
    name: text
    for name, text in SOURCES.items()
    if name.split(".")[1] not in ("methods", "cli", "analysis", "evaluation", "__init__")
}


def imports_of(name):
    """Includes those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            yield from SOURCES.keys() & {module, *(f"{module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            yield from SOURCES.keys() & {alias.name for alias in node.names}


IMPORTS = {name: set(imports_of(name)) for name in SOURCES if name != "rl_dlm.__init__"}


def test_imports_point_one_way():
    def depth(name):
        return LAYERS.index(name.split(".")[1])

    assert sum(map(len, IMPORTS.values())) > 500
    assert [(name, each) for name, imported in IMPORTS.items() for each in imported if depth(each) < depth(name)] == []
    TopologicalSorter(IMPORTS).prepare()  # raises on a circle of files


def test_the_page_lists_the_folders_in_that_order():
    listed = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert listed == LAYERS[1 : LAYERS.index("recipes")]


def test_no_folder_has_over_20_files():
    assert max(Counter(name.rpartition(".")[0] for name in SOURCES).values()) <= 20


def test_the_core_names_a_method_only_where_it_reads_published_checkpoints():
    names = re.compile(r"dsl|crocodil|multi[-_ ]?(block|bd|tf)|\bsde|\blatent|autoencoder", re.IGNORECASE)
    assert [name for name, text in CORE.items() if names.search(text)] == ["rl_dlm.models.checkpoints.extra_weights"]


def test_the_core_reaches_methods_only_through_the_table():
    assert {each for name in CORE for each in IMPORTS[name] if ".methods." in each} == {"rl_dlm.methods.table"}


def test_no_code_asks_for_an_engine_or_a_family_by_name():
    asks = re.compile(
        r"""\.engine\s*(==|!=|in|not in)|["']\s+(not )?in [\w.]*\.(engine|model_type)|\.model_type\s*[!=]="""
    )
    assert [name for name, text in SOURCES.items() if asks.search(text) and ".checkpoints." not in name] == []


def test_only_the_front_knows_the_names_of_trls_arguments():
    names = re.compile(r"\b(num_generations|num_iterations|max_completion_length|use_vllm|reward_weights)\b")
    knowing = {name for name, text in SOURCES.items() if names.search(text) and ".trl." not in name}
    assert knowing == {"rl_dlm.runs.migrations"}


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {name.rpartition(".")[0] for name in SOURCES}


def test_recipes_and_rewards_load_without_torch():
    code = "import sys; sys.modules['torch'] = None; import rl_dlm.rewards.grader; from rl_dlm.recipe import load; "
    code += "[load.load_recipe(name) for name in load.bundled_names()]"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
