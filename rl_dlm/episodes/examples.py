"""Encodes rows as the prompts that a model is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rl_dlm.data.chats import Chat, for_template, objects_in
from rl_dlm.data.config import DataConfig, PromptConfig
from rl_dlm.data.lengths import fitting
from rl_dlm.data.task_names import tasks_of
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row, cell, is_chat
from rl_dlm.rollout.chat_template import ChatTemplate
from rl_dlm.rollout.prompts import Rendered, encode_prompts


class Example(NamedTuple):
    """Holds a row with its encoded prompt."""

    row: Row
    prompt_ids: list[int]
    task: str | None = None


def template_variables(row: Row) -> dict[str, Any]:
    """Returns what a row's columns `tools` and `chat_template_kwargs` give to the chat template."""
    given = objects_in(cell(row, "chat_template_kwargs") or [], "chat_template_kwargs")
    variables = {key: value for each in given for key, value in each.items() if value is not None}
    tools = objects_in(cell(row, "tools") or [], "tools")
    if tools and variables.setdefault("tools", tools) != tools:
        raise UserError("`tools` and `chat_template_kwargs` name different tools. Keep one.")
    return variables


def _names(tools: Sequence[dict[str, Any]]) -> set[str]:
    return {str((tool.get("function") or tool).get("name")) for tool in tools}


class PromptEncoder:
    """Decides which prompts go through the chat template, and encodes them."""

    def __init__(self, tokenizer: Any, config: PromptConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.template = ChatTemplate(tokenizer, config.chat_template_kwargs or {})
        self.tools: Callable[[Row], list[dict[str, Any]]] = lambda _: []
        """Gives the descriptions of the tools that the model can call in a row's episode."""

    def variables(self, row: Row) -> dict[str, Any] | None:
        """Returns what the chat template gets for a row, or None if its prompt is a plain text or ids."""
        prompt, tools = self.wrapped(row["prompt"]), self.tools(row)
        if not is_chat(prompt):
            if tools:
                raise UserError(
                    "Tools are described in a chat, and its prompt is none. Give one, or set data.chat=true."
                )
            return {} if isinstance(prompt, str) and self.template.signs_in(prompt) else None
        variables = template_variables(row)
        if tools and (lacking := _names(variables.get("tools", ())) - _names(tools)):
            raise UserError(f"Its `tools` has {min(lacking)}, which `turns` lacks. Add it there, or remove the column.")
        return variables | {"tools": tools} if tools else variables

    def as_chat(self, row: Row) -> Chat:
        """Returns a row's prompt as messages, also if the model gets it as it stands."""
        if is_chat(prompt := self.wrapped(row["prompt"])):
            return for_template(prompt)
        return [{"role": "user", "content": prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)}]

    def wrapped(self, prompt: Any) -> Any:
        """Wraps a plain prompt as a user message, unless `chat` is off or the prompt is rendered already."""
        prompt, chat = prompt.tolist() if hasattr(prompt, "tolist") else prompt, self.config.chat
        if not (prompt and isinstance(prompt, str) and (self.template.exists if chat is None else chat)):
            return prompt
        if not (signs := self.template.signs_in(prompt)):
            return [{"role": "user", "content": prompt}]
        if chat or signs == 1:
            raise UserError(
                "The prompt holds the chat template, or a part of it, and would be wrapped in it again. "
                "Remove that, or set data.chat=false to take every prompt as it stands."
            )
        if not all(text.endswith("}") or self.template.has_header(text) for text in self.config.templates):
            raise UserError(
                "The prompt holds the chat template, so the text of data.template or of the task would land in the "
                "model's turn. Give the question alone, or set data.template='{prompt}', or data.chat=false."
            )
        return prompt

    def rendered(self, row: Row) -> Any:
        """Returns a row's prompt as the chat template writes it, or as it stands if it is no chat."""
        prompt = self.wrapped(row["prompt"])
        return (
            Rendered(self.template.prompt(prompt, self.variables(row)))
            if is_chat(prompt) or self.tools(row)
            else prompt
        )

    def ids(self, rows: Sequence[Row]) -> list[list[int]]:
        prompts = []
        for number, row in enumerate(rows, 1):
            if row.get("prompt") is None:
                raise UserError(f"Row {number} has no `prompt`. Its columns are: {', '.join(row)}.")
            try:
                prompts.append(self.rendered(row))
            except UserError as error:
                raise UserError(f"Row {number}: {error}") from None
        self._check_variables(prompts)
        return encode_prompts(self.tokenizer, prompts)

    def examples(self, rows: Sequence[Row], config: DataConfig) -> list[Example]:
        """Encodes the rows whose prompts are within the limit."""
        examples = list(map(Example, rows, self.ids(rows), tasks_of(rows, config.task_column)))
        lengths = [len(example.prompt_ids) for example in examples]
        return [examples[index] for index in fitting(lengths, config.max_prompt_tokens, config.overlong)]

    def _check_variables(self, prompts: Sequence[Any]) -> None:
        """Refuses a key of data.chat_template_kwargs that has no effect."""
        for key in self.template.variables:
            if prompts and all(type(prompt) is str for prompt in prompts):
                raise UserError("No prompt goes through a chat template. Remove data.chat_template_kwargs.")
            if self.template.exists and key not in str(self.tokenizer.chat_template):
                raise UserError(
                    f"The model's chat template reads no {key!r}. Remove it from data.chat_template_kwargs."
                )


def reference_text(row: Row, turn: int = 0) -> str | None:
    """Returns the text of one of the model's turns in a row's `completion`, which text measures compare with."""
    completion: Any = row.get("completion")
    if is_chat(completion):
        return [message for message in completion if message["role"] == "assistant"][turn]["content"]
    return None if completion is None else str(completion)


def encode_rows(rows: Sequence[Row], tokenizer: Any, config: DataConfig) -> list[Example]:
    return PromptEncoder(tokenizer, config).examples(rows, config)
