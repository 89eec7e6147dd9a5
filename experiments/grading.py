"""Measures the graders: their agreement with public benchmarks, their counts on LLaDA's generations, and their speed.

    python experiments/grading.py DATA [--only agreement harder published llada speed] [--output runs/grading]

docs/results-checks.md lists the files that DATA must hold.
"""

import argparse
import ast
import json
import logging
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from rl_dlm.data.files import read_rows
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.rewards.final_answer import final_answers
from rl_dlm.rewards.grader import Grader
from rl_dlm.rewards.workers import cores

Row = dict[str, Any]

REPEATS = 5
HANG_TIMEOUT = 4.0


def verdicts(reward: str, rows: list[Row], completions: list[str]) -> list[bool | None]:
    with Grader([reward]) as grader:
        return grader.grade(rows, completions).correct


def passes(reward: str, rows: list[Row], completions: list[str]) -> str:
    return f"{verdicts(reward, rows, completions).count(True)} of {len(rows)}"


def agreement(data: Path) -> Row:
    problems = read_rows(data / "gsm8k/example_model_solutions.jsonl")
    labelled = [(row, each) for row in problems for each in row.values() if isinstance(each, dict)]
    golds = [{"answer": row["ground_truth"]} for row, _ in labelled]
    ours = verdicts("math", golds, [each["solution"] for _, each in labelled])
    agreed = sum(verdict == each["is_correct"] for verdict, (_, each) in zip(ours, labelled, strict=True))
    math500 = read_rows(data / "math500/test.jsonl")
    humaneval = read_rows(data / "humaneval/HumanEval.jsonl.gz")
    mbpp = read_rows(data / "mbpp/sanitized-mbpp.json")
    full_mbpp = read_rows(data / "mbpp/mbpp.jsonl")
    return {
        "gsm8k_labels": f"{agreed} of {len(labelled)}",
        "math500": passes("math", math500, [row["solution"] for row in math500]),
        "humaneval": passes("code", humaneval, [row["canonical_solution"] for row in humaneval]),
        "mbpp_sanitized": passes("code", mbpp, [row["code"] for row in mbpp]),
        "mbpp_full": passes("code", full_mbpp, [row["code"] for row in full_mbpp]),
    }


def harder(data: Path) -> Row:
    """Checks KodCode's pytest files on their solutions, whole and emptied."""
    kodcode = read_rows(data / "kodcode/Verified_*_Complete.json")
    solutions = [row["response"] for row in kodcode]
    return {
        "kodcode": passes("code", kodcode, solutions),
        "kodcode_emptied": passes("code", kodcode, list(map(emptied, solutions))),
    }


def published(data: Path) -> Row:
    """Reads the golds of DeepMath and DeepScaleR, and grades MMLU-Pro's published outputs beside its own extraction."""
    deepmath = sorted({row["ground_truth"] for row in read_rows(data / "math_deepmath_deal.jsonl")})
    golds, boxes = [{"answer": gold} for gold in deepmath], [rf"\boxed{{{gold}}}" for gold in deepmath]
    neighbours = verdicts("math", golds[:-1], boxes[1:])
    result: Row = {
        "deepmath": passes("math", golds, boxes),
        "deepmath_equal_neighbours": [deepmath[at : at + 2] for at, equal in enumerate(neighbours) if equal],
    }
    for name in ("aime", "amc", "math500", "minerva", "olympiad_bench"):
        cells = [row["reward_model"]["ground_truth"] for row in read_rows(data / f"deepscaler/{name}.parquet")]
        firsts = [ast.literal_eval(cell)[0] if cell.startswith(("['", '["')) else cell for cell in cells]
        boxes = [rf"\boxed{{{first.replace('$', '') if name == 'olympiad_bench' else first}}}" for first in firsts]
        result[name] = passes("math", [{"answer": cell} for cell in cells], boxes)
    for path in sorted(data.glob("mmlu_pro/*.json")):
        rows = [row for row in json.loads(path.read_text()) if isinstance(row, dict)]
        texts = [row.get("generated_text") or row.get("model_outputs") or "" for row in rows]
        with Grader(["math"]) as grader:
            grades = grader.grade(rows, texts)
        outcomes = zip(rows, grades.correct, grades.notes, strict=True)
        counts = Counter(f"theirs {row['pred'] == row['answer']}, ours {note or ours}" for row, ours, note in outcomes)
        with_text = [f"The answer is ({row['answer']}) {row['options'][row['answer_index']]}" for row in rows]
        result[path.stem] = dict(sorted(counts.items())) | {"letter_with_its_text": passes("math", rows, with_text)}
    return result


def emptied(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = [ast.Pass()]
    return ast.unparse(tree)


def generations(data: Path, task: str) -> list[Row]:
    return [row for path in sorted(data.glob(f"llada_generations/{task}_*.json")) for row in read_rows(path)]


def llada(data: Path) -> Row:
    """Counts LLaDA's correct generations, and lists each maths row on which math-verify's defaults disagree."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    gsm8k = {row["question"]: row["answer"].rpartition("#### ")[2] for row in read_rows(data / "gsm8k/test.jsonl")}
    result: Row = {}
    for task in ("gsm8k", "math500"):
        rows = generations(data, task)
        texts = [row["generations"] for row in rows]
        golds = [gsm8k[row["question"]] if task == "gsm8k" else row["ground_truth"] for row in rows]
        ours = verdicts("math", [{"answer": gold} for gold in golds], texts)
        theirs = [verify(parse(f"${gold}$"), parse(text)) for gold, text in zip(golds, texts, strict=True)]
        differences = [
            {"ours": mine, "gold": gold, "answers": [each.text for each in final_answers(text)], "end": ending(text)}
            for mine, other, gold, text in zip(ours, theirs, golds, texts, strict=True)
            if mine != other
        ]
        counts = Counter(each["ours"] for each in differences)
        result[task] = {"rows": len(rows), "ours": ours.count(True), "math_verify": sum(theirs)}
        result[task] |= {"only_ours": counts[True], "only_math_verify": counts[False], "differences": differences}
    rows = generations(data, "countdown")
    problems = [dict(zip(("nums", "target"), row["ground_truth"], strict=True)) for row in rows]
    result["countdown"] = passes("countdown", problems, [row["generations"] for row in rows])
    rows = generations(data, "sudoku")
    problems = [{"puzzle": re.findall(r"\d{16}", row["question"])[0]} for row in rows]
    result["sudoku"] = passes("sudoku", problems, [row["generations"] for row in rows])
    return result


def ending(text: str) -> str:
    return text.replace("<|endoftext|>", "")[-160:]


def speed(data: Path) -> Row:
    """Times the grading of HumanEval's references, with start-up. Variants alternate, so that load hits them alike."""
    rows = read_rows(data / "humaneval/HumanEval.jsonl.gz")
    references = [row["canonical_solution"] for row in rows]

    def plain() -> None:
        for row in rows:
            program = f"{row['prompt']}{row['canonical_solution']}\n{row['test']}\ncheck({row['entry_point']})"
            subprocess.run([sys.executable, "-I", "-c", program], check=True, capture_output=True)

    def sandboxed(workers: int, hanging: int = 0) -> None:
        with Grader([RewardConfig(name="code", timeout=HANG_TIMEOUT, options={"workers": workers})]) as grader:
            hangs = ["    import time; time.sleep(3600)"] * hanging
            correct = grader.grade(rows[:hanging] + rows, hangs + references).correct
        if correct != [False] * hanging + [True] * len(rows):
            raise SystemExit("The sandbox gave a wrong verdict.")

    variants: dict[str, Callable[[], None]] = {
        "plain_serial": plain,
        "sandbox_one_worker": lambda: sandboxed(1),
        "sandbox_all_cores": lambda: sandboxed(cores()),
        "sandbox_one_worker_one_hang": lambda: sandboxed(1, hanging=1),
    }
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(REPEATS):
        for name, run in variants.items():
            start = time.perf_counter()
            run()
            seconds[name].append(round(time.perf_counter() - start, 2))
    timings = {name: {"median": median(each), "min": min(each), "max": max(each)} for name, each in seconds.items()}
    return {"cores": cores(), "repeats": REPEATS, "hang_timeout": HANG_TIMEOUT, **timings}


def main() -> None:
    parts = {"agreement": agreement, "harder": harder, "published": published, "llada": llada, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, default=Path("runs/grading"))
    arguments = parser.parse_args()
    summary = json.dumps({name: parts[name](arguments.data) for name in arguments.only}, indent=1)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "summary.json").write_text(summary + "\n")
    print(summary)


if __name__ == "__main__":
    main()
