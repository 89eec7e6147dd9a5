"""Writes an episode as a line of saved generations, or of samples.jsonl."""

from typing import Any

from tokenizers.decoders import DecodeStream

from rl_dlm.episodes.episode import Episode
from rl_dlm.logs import RESERVED_COLUMNS, without_clashes
from rl_dlm.rollout.rollout import Rollout

MAX_LOGGED_CELL = 100_000  # characters


def generation_record(episode: Episode) -> dict[str, Any]:
    """Returns the episode's row and its grades. `rl-dlm score` can grade that again."""
    note = {"note": episode.note} if episode.note else {}
    return {
        "prompt": episode.row["prompt"],
        **{name: cell for name, cell in episode.row.items() if name not in episode.extras and name != "note"},
        **without_clashes(episode.extras, RESERVED_COLUMNS, "extra"),
        "completion": episode.messages or episode.text,
        **({"model_turns": len(episode.turns)} if episode.messages else {}),
        "reward": episode.reward,
        "rewards": episode.rewards,
        "correct": episode.correct,
        "truncated": episode.reply.truncated,
        **note,
    }


def sample_record(episode: Episode, split: str, tokenizer: Any) -> dict[str, Any]:
    """Returns the episode's line of samples.jsonl. A run writes many, so they leave out a row's largest cells."""
    large = {name for name, cell in episode.row.items() if len(str(cell)) > MAX_LOGGED_CELL}
    left_out = large - {"prompt", "completion"} | {"split", "step"}
    record = {name: value for name, value in generation_record(episode).items() if name not in left_out}
    task = {"by_task": episode.task} if episode.task else {}
    denoising = [_denoising(turn.rollout, tokenizer) for turn in episode.turns]
    return {"split": split, **record, **task, "denoising": denoising if episode.messages else denoising[0]}


def _denoising(rollout: Rollout, tokenizer: Any) -> dict[str, list[Any]] | None:
    """Splits a completion's text into tokens, with the step that revealed each. None if they do not spell it."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    ids = rollout.completion_ids if rollout.truncated else rollout.completion_ids[:-1]
    added, stream = backend.get_added_tokens_decoder(), DecodeStream(skip_special_tokens=False)
    hidden = {token for token in added.keys() & ids if added[token].content not in rollout.text}
    try:  # a split character goes to its last token
        tokens = ["" if token in hidden else stream.step(backend, token) or "" for token in ids]
    except Exception:  # the library raises a bare one where a token changes the text before it
        return None
    if not rollout.text.startswith(spelt := "".join(tokens)):
        return None
    if (rest := rollout.text[len(spelt) :]) and not rollout.truncated:
        tokens.append(rest)  # the end of a stop text
    elif tokens:
        tokens[-1] += rest  # an unfinished character
    return {"tokens": tokens, "reveal_steps": rollout.reveal_steps[: len(tokens)]}
