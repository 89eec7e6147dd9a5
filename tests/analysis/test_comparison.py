"""What `compare` and `plot` make of run folders, written here by hand."""

import csv
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from rl_dlm.analysis import comparison, runs
from rl_dlm.analysis.plots import plot_runs, plot_sweep
from rl_dlm.cli.runs import compare
from rl_dlm.runs.layout import FINAL, INPUTS, METRICS


@pytest.fixture
def make(tmp_path, monkeypatch):
    recipes = {}
    for module in (runs, comparison):
        monkeypatch.setattr(module, "stored_keys", recipes.get)

    def make(keys, seed=0, metrics=None, rows="same"):
        run = tmp_path / f"run{len(recipes)}"
        (run / FINAL).mkdir(parents=True)
        (run / METRICS).write_text(json.dumps({"step": 1, "loss": 0.5} | (metrics or {})) + "\n")
        (run / INPUTS).write_text(json.dumps({"data": {"train": rows}}))
        recipes[run] = keys | {"training.seed": seed}
        return run

    return make


def texts_of(svg):
    """Parses an SVG, in whose comments matplotlib repeats each line of text."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return [node.text.strip() for node in ElementTree.parse(svg, parser).iter(ElementTree.Comment)]


@pytest.mark.filterwarnings("error::UserWarning")  # a missing glyph, or a layout that does not fit
def test_labels_are_whole_and_control_characters_stay_text(make, tmp_path, capsys):
    values = ["Say yes/no: {prompt}", "\x1b[1m\x00\n{prompt}\uffff", "/no_think a/b", "word " * 60 + "end"]
    folders = [make({"data.template": value}) for value in values]
    compare(folders)
    shown = [values[0], r"\x1b[1m\x00\n{prompt}\uffff", *values[2:]]
    table = capsys.readouterr().out
    assert all(f"data.template={value} " in table for value in shown)
    plot_runs(folders, tmp_path / "a.svg")
    assert all(f"data.template={value}" in " ".join(texts_of(tmp_path / "a.svg")) for value in shown)
    row = {"swept": "k", "value": "\x07", "reward": 1, "passes": 1, "tokens_per_pass": 1, "seconds": 1}
    plot_sweep({"_a\x1b": [row]}, tmp_path / "b.svg")
    assert {r"_a\x1b", r"\x07", "forward passes a completion"} <= set(texts_of(tmp_path / "b.svg"))


def test_only_a_shared_folder_is_left_out_of_a_label(make, tmp_path):
    names = [f"{tmp_path}/a/final", f"{tmp_path}/b/final", "owner/model"]
    labels = runs.arms_of([make({"model.name": name}) for name in names])
    assert list(labels) == ["model.name=a/final", "model.name=b/final", "model.name=owner/model"]


def test_the_bounds_of_a_share_lie_within_0_and_1(make):
    def arm(name, values):
        return [make({"k": name}, seed, {"eval/accuracy": v, "reward": v}) for seed, v in enumerate(values)]

    arms = {"a": arm("a", [0, 0.1]), "b": arm("b", [1, 0.6])}
    low, high, reward, _ = comparison.compare(arms, ["eval/accuracy", "reward"])
    assert (low["last_low"], low["last_high"]) == (0, pytest.approx(0.05 + 12.7062 * 0.05))
    assert (high["last_high"], high["difference_low"], high["difference_high"]) == (1, -1, 1)
    assert reward["last_low"] < 0


def test_runs_on_other_rows_are_not_averaged_as_seeds(make):
    folders = [make({}, seed, rows=rows) for seed, rows in enumerate(["old", "new", "old"])]
    assert list(runs.arms_of(folders).values()) == [folders[::2], folders[1:2]]
    assert [row["seeds"] for row in comparison.compare({"a sweep's arm": folders})] == [2, 1]


HOSTILE = r"=1+1;@x -- [a]* 50% & $b_c$ #1 {d} ~e^ \input{/dev/null} <f>|`g' " + '"h"'


@pytest.fixture
def written(make, tmp_path):
    """The folder with a comparison's files, whose metric's name and labels a spreadsheet or TeX would run."""
    values = {HOSTILE: [0.25, 0.5], "é": [-1.0, -2.0]}
    folders = [make({"-k": k}, seed, {"+m": v}) for k, each in values.items() for seed, v in enumerate(each)]
    compare(folders, ["+m"], output=[tmp_path / f"out.{suffix}" for suffix in ("csv", "tex", "pdf")])
    return tmp_path


def test_a_table_is_written_with_its_seeds_and_intervals_and_texts_stay_text(written):
    with (written / "out.csv").open(encoding="utf-8-sig") as file:
        first, second = csv.DictReader(file)
    assert (first["metric"], first["arm"], second["arm"]) == ("'+m", f"'-k={HOSTILE}", "'-k=é")
    figures = [float(second[key]) for key in ("seed_0", "seed_1", "seeds", "last", "last_low", "difference")]
    assert figures == pytest.approx([-1, -2, 2, -1.5, -1.5 - 12.7062 * 0.5, -1.875], abs=1e-4)
    table = (written / "out.tex").read_text()
    assert r"50\% \& \$b\_c\$ \#1 \{d\}" in table and r"\input" not in table
    assert r"& 2 & 1 & $-$1.5 & $-$1.5 [$-$7.853, 4.853] &" in table
    assert (written / "out.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler")
def test_tex_sets_a_label_as_it_was_written(written):
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern}\pdfpagewidth=20in"
    (written / "paper.tex").write_text(preamble + r"\begin{document}\input{out}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=written, check=True, capture_output=True)
    for name in ("paper.pdf", "out.pdf"):
        text = subprocess.run(["pdftotext", "-layout", name, "-"], cwd=written, capture_output=True, text=True).stdout
        assert "".join(HOSTILE.split()) in "".join(text.split())
