"""Your own rewards, in TRL's convention. own_data.yaml uses both."""


def same_digits(completions, answer, **_):
    """The share of the answer's places that are right. Each data column arrives as a list, here `answer`."""
    return [
        sum(got == wanted for got, wanted in zip(text, gold, strict=False)) / len(gold)
        for text, gold in zip(completions, answer, strict=True)
    ]


def brevity(completion_ids, limit=8, **_):
    """Charges for each token past `limit`, which the recipe sets under `options`."""
    return [-max(0, len(ids) - limit) / limit for ids in completion_ids]
