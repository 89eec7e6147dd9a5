"""`--dry-run`: builds the real run's algorithm around a model on the meta device, and sizes the run from it.

So it has no checks of its own. What is not at hand is named under `not_checked`, and the rest is still done.
"""

import gc
import warnings
from contextlib import ExitStack, nullcontext
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from rl_dlm.data.load import load_rows
from rl_dlm.episodes.toolbox import toolbox_and_grader
from rl_dlm.errors import UserError
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import Verb
from rl_dlm.recipe.tree import MODEL_KEYS
from rl_dlm.runs.folder import RunFolder
from rl_dlm.training.algorithm import Algorithm
from rl_dlm.training.build import build_algorithm
from rl_dlm.training.dry_run.duration import UTILISATION, hours, phase_seconds
from rl_dlm.training.dry_run.gpus import USABLE, Gpu, find_gpu
from rl_dlm.training.dry_run.memory import MemoryEstimate
from rl_dlm.training.dry_run.meta_backend import MetaRuntime
from rl_dlm.training.dry_run.meta_device import LiveBytes
from rl_dlm.training.dry_run.placeholders import placeholder_recipe, placeholder_rows
from rl_dlm.training.dry_run.weightless import Unavailable, Weightless
from rl_dlm.training.dry_run.workload import workload_of
from rl_dlm.training.from_recipe import check_folder
from rl_dlm.training.record import check_start, run_record, with_prompts
from rl_dlm.training.setup import UNNAMED, Rows, Setup, require_verdicts


def dry_run_report(
    recipe: Recipe,
    verb: Verb,
    processes: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    gpu: Gpu | None = None,
    resume_from: Path | None = None,
) -> dict[str, Any]:
    """Refuses what the run would refuse before its first step, and returns its sizes. It loads no weights."""
    check_folder(recipe, resume, overwrite, resume_from)
    recipe.training.export_hub_token()
    report: dict[str, Any] = {"recipe": recipe.resolved(), "processes": processes}
    not_checked: list[str] = []
    if rows := _rows(recipe, not_checked):
        report["rows"] = {"train": len(rows.train), "eval": len(rows.held_out)}
    folder = RunFolder(recipe.training.output_dir)
    if record := run_record(recipe, rows, resume_from) if rows and (resume_from or folder.own_files()) else None:
        check_start(folder, record, resume, overwrite)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        live = stack.enter_context(LiveBytes())
        stack.callback(unset_hf_deepspeed_config)  # or transformers would shard the next model that is loaded
        try:
            algorithm, has_prompts = _algorithm(recipe, verb, rows, processes, not_checked)
        except UserError as error:
            if not isinstance(error, Unavailable) and not _lacks_hub_model(recipe, error):
                raise
            return report | {"no_estimate": str(error), "not_checked": [*not_checked, f"The model: {error}"]}
        if (setup := algorithm.setup).worker:
            setup.worker.grader.close()
        if record and has_prompts:
            check_start(folder, with_prompts(record, setup), resume, overwrite)
        setup.backend.prepare()
        workload = workload_of(algorithm, processes)
        lengths = [len(example.prompt_ids) for example in setup.train_examples]
        report["prompt_tokens"] = {"mean": round(fmean(lengths), 1), "longest": max(lengths), "of_data": has_prompts}
        estimate = MemoryEstimate(workload, live)
        report["memory_gb"], report["disk_gb"] = estimate.gigabytes(), estimate.disk_gigabytes()
    if gpu is None:
        gpu = find_gpu(None)._replace(memory_gb=None) if recipe.model.device == "cpu" else find_gpu(None)
    report["gpu"], report["operations"] = {"name": gpu.name, "memory_gb": gpu.memory_gb}, estimate.operations
    if gpu.memory_gb is not None:
        report["fits"] = report["memory_gb"]["peak"] <= USABLE * gpu.memory_gb
    if setup.meter.counts_flops:
        report["flops"], report["utilisation"], report["device_flops"] = workload.flops(), UTILISATION, gpu.flops
        report["seconds"] = phase_seconds(
            workload.phases(report["flops"]), estimate.operations, estimate.weight_bytes, gpu
        )
        report["hours"] = hours(report["seconds"], workload.config)
    return report | {"not_checked": [*dict.fromkeys(not_checked), *_rough(recipe, setup)]}


def _lacks_hub_model(recipe: Recipe, error: UserError) -> bool:
    """Whether the error is that the hub did not supply a further model, which a method's key names."""
    keys = (key for key in MODEL_KEYS if str(error).startswith(key) and isinstance(error.__context__, OSError))
    return any(not Path(attrgetter(key)(recipe)).is_absolute() for key in keys)


def _rows(recipe: Recipe, not_checked: list[str]) -> Rows | None:
    """Reads the data as the run does. Returns None if the hub does not supply it."""
    splits = []
    for split in ("train", "eval"):
        try:
            splits.append(load_rows(recipe.data, split))
        except UserError as error:
            if not (any(source.needs_hub for source in recipe.data.sources) and isinstance(error.__cause__, OSError)):
                raise
            not_checked.append(f"The data: {str(error).splitlines()[0]}")
    if len(splits) == 2:
        return Rows(splits[0], {UNNAMED: splits[1]})
    with toolbox_and_grader(recipe)[1] or nullcontext() as grader:
        if grader:
            grader.check([])
        require_verdicts(grader, recipe)
    return None


def _algorithm(
    recipe: Recipe, verb: Verb, rows: Rows | None, processes: int, not_checked: list[str]
) -> tuple[Algorithm, bool]:
    """Builds the run's algorithm, and says whether its prompts are the data's, which takes a tokenizer."""

    def build(recipe: Recipe, rows: Rows, model: Weightless) -> Algorithm:
        try:
            return build_algorithm(recipe, verb, rows, MetaRuntime(model, processes=processes))
        finally:
            not_checked.extend(model.not_checked)

    try:
        if rows:
            return build(recipe, rows, Weightless(**recipe.model.model_dump())), True
    except Unavailable as error:
        not_checked.append(f"The prompts' lengths, which need the model's tokenizer: {error}")
    model = Weightless(**recipe.model.model_dump(), shapes_suffice=True)
    algorithm = build(placeholder_recipe(recipe), placeholder_rows(recipe, rows, model), model)
    gc.collect()  # or what cycles hold of the discarded models would be freed during a phase, and hide its memory
    return algorithm, False


def _rough(recipe: Recipe, setup: Setup) -> list[str]:
    """Names what is sized as something else."""
    notes = []
    samplings = setup.recipe.samplings if setup.worker else ()
    if any(sampling.method for sampling in samplings):
        notes.append("A method's sampler: its FLOPs, and the scoring of its rollouts, count as the block sampler's.")
    if any(sampling.section.is_remote for sampling in samplings):
        notes.append("The vLLM server: it was not contacted, and its memory and FLOPs are left out.")
    if any(sampling.compile for sampling in samplings):
        notes.append("sampling.compile: the time to compile, and the host's time in rollouts, are left out.")
    if any(reward.name == "reward_model" for reward in recipe.rewards):
        notes.append("The reward model: its weights are counted, and its activations and FLOPs are left out.")
    if recipe.turns and samplings:
        notes.append("Turns: every episode is taken to reach its limits, and the time of its answers is left out.")
        if not recipe.turns.max_tokens:
            notes.append(
                f"Answers to turns: each is taken to have {recipe.turns.max_result_tokens} tokens, though nothing "
                "bounds them. Set turns.max_tokens."
            )
    if getattr(recipe.objective, "dynamic_sampling", False):
        notes.append("Dynamic sampling: its further rounds are left out of the time.")
    return notes
