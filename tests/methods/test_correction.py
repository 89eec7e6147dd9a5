import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from oracles import STOP, Plain, make_model
from rl_dlm import SamplingConfig
from rl_dlm.errors import UserError
from rl_dlm.evaluation import text_measures
from rl_dlm.methods.dsl.correction import apply_changes, changes_in, correct_lines, laid_out

CONFIG = SamplingConfig(max_new_tokens=12)


@pytest.mark.parametrize("kind", ["bidirectional", "bidirectional_shifted", "encoder"])
@pytest.mark.parametrize("margin", [0, 0.3])
def test_correction_is_the_argmax_of_one_plain_pass(kind, margin):
    model, lines = make_model(kind), ["31415926", "", "271", "31415926"]
    for line, changes in zip(lines, correct_lines(model, [5], lines, CONFIG, margin), strict=True):
        ids = [5, *map(int, line), STOP]
        chances = Plain(model).log_probs([5], ids).exp()
        best = chances.max(-1)
        expected = [
            int(best.indices[i]) if best.indices[i] < 10 and best.values[i] - chances[i, ids[i]] > margin else ids[i]
            for i in range(1, len(ids) - 1)
        ]
        assert apply_changes(line, changes) == "".join(map(str, expected))


def test_only_changed_tokens_are_rewritten():
    words = Tokenizer(models.WordPiece({"[UNK]": 0, "the": 1, "cat": 2, "##s": 3, "dog": 4, "!": 5}, unk_token="[UNK]"))
    words.normalizer, words.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    words.decoder = decoders.WordPiece()
    model = make_model("encoder")
    model.tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=words), "THE  Cat cats ☃!"
    assert apply_changes(text, changes_in(model, text, [1, 2, 4, 3, 0, 5])) == "THE  Cat dogs ☃!"


def test_an_overlong_line_is_named():
    with pytest.raises(UserError, match="Line 2 is longer"):
        correct_lines(make_model("encoder"), "", ["1", "2" * 13], CONFIG, 0)


def test_corruption_and_its_rates():
    model = make_model("bidirectional")
    clean = [laid_out(model, [1], "0123456789", CONFIG)] * 50
    broken = text_measures.corrupted(model, clean, 0.3, seed=0)
    assert {int((a.tokens != b.tokens).sum()) for a, b in zip(clean, broken, strict=True)} == {3}
    assert all(b.tokens[0] == 1 and b.tokens[-1] == STOP and b.tokens[1:-1].max() < 10 for b in broken)
    for mended, expected in ((clean, (1, 1)), (broken, (0, 1))):
        rates = text_measures.correction_rates(clean, broken, [each.tokens[1:] for each in mended])
        assert (rates["fix_rate"], rates["clean_kept"]) == expected
    zeros = text_measures.correction_rates(clean, broken, [np.zeros(11)] * 50)
    assert 0.3 * zeros["fix_rate"] + 0.7 * zeros["clean_kept"] == pytest.approx(0.1)
