"""Decides what kind of teacher a model is, and refuses one that cannot teach this student."""

from collections.abc import Collection

import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.estimators.teachers import CausalTeacher, DiffusionTeacher, Teacher
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.models.transfers import upload
from rl_dlm.rollout.config import block_size_for

SAME_TOKENIZER = "Choose a teacher that has the student's tokenizer."


def _tokens(model: DiffusionLM) -> dict[int, str]:
    return {index: token for token, index in model.tokenizer.get_vocab().items()}


def _differing_tokens(student: DiffusionLM, teacher: DiffusionLM, prompt_ids: Collection[int]) -> set[int]:
    """Returns the ids that the tokenizers differ in. Only added tokens that no prompt holds may, such as a mask."""
    sizes = [each.backbone.config.vocab_size for each in (student, teacher)]
    if student.tokenizer is None or teacher.tokenizer is None:
        if sizes[0] != sizes[1] and teacher.device.type != "meta":  # a dry run says that it could not check
            raise UserError(f"The teacher's vocabulary has {sizes[1]} tokens, not {sizes[0]}. {SAME_TOKENIZER}")
        return set()
    ours, theirs = _tokens(student), _tokens(teacher)
    differing = {index for index in ours.keys() | theirs.keys() if ours.get(index) != theirs.get(index)}
    ordinary = [
        tokens.keys() - model.tokenizer.added_tokens_decoder.keys() - {model.spec.mask_id}
        for tokens, model in ((ours, student), (theirs, teacher))
    ]
    needed = ordinary[0] | ordinary[1] | {*student.spec.stop_ids, *prompt_ids}
    if wrong := differing & needed or {index for index in ordinary[0] if sizes[1] <= index < sizes[0]}:
        index = min(wrong)
        theirs = theirs if index < sizes[1] else {}
        raise UserError(
            f"The teacher has another vocabulary: id {index} is {ours.get(index)!r} to the student, and "
            f"{theirs.get(index)!r} to the teacher. {SAME_TOKENIZER}"
        )
    return differing


def _shared_tokens(student: DiffusionLM, teacher: DiffusionLM, differing: set[int]) -> Tensor | None:
    sizes = [each.backbone.config.vocab_size for each in (student, teacher)]
    left_out = differing | {student.spec.mask_id, teacher.spec.mask_id}
    if sizes[0] == sizes[1] and len(left_out) == 1:
        return None
    shared = torch.ones(min(sizes), dtype=torch.bool)
    shared[[index for index in left_out if index is not None and index < len(shared)]] = False
    return upload(shared.numpy(), student.device)


def _check_blocks(student: DiffusionSpec, teacher: DiffusionSpec, block_sizes: set[int | None]) -> None:
    """Refuses a diffusion teacher that cannot attend to the student's views as it was trained to."""
    if teacher.mask_id is None:
        raise UserError("The teacher denoises uniform noise, and cannot read the student's masks. Choose another.")
    for size in (block_size_for(student, each) for each in block_sizes) if teacher.block_causal else ():
        if (teacher.block_size, teacher.block_origin) != (size, student.block_origin):
            raise UserError(
                f"The teacher attends in blocks of {teacher.block_size} from the {teacher.block_origin}, and the "
                f"student writes blocks of {size} from the {student.block_origin}. Make block_size and block_origin "
                "agree, in `model` or in `teacher`."
            )


def as_teacher(
    model: DiffusionLM, student: DiffusionLM, block_sizes: set[int | None], prompt_ids: Collection[int]
) -> Teacher:
    """Returns a frozen model as the teacher of a student that samples with these values of `sampling.block_size`."""
    differing = _differing_tokens(student, model, prompt_ids)
    shared = _shared_tokens(student, model, differing)
    if model.spec.is_causal:
        return CausalTeacher(model, shared, tuple(differing))
    _check_blocks(student.spec, model.spec, block_sizes)
    return DiffusionTeacher(model, shared, tuple(differing))
