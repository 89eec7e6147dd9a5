import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oracles import MASK, STOP, VOCAB, gradient, make_model
from rl_dlm.models.activation_checkpointing import checkpoint_activations
from rl_dlm.models.checkpoints.families import CAUSAL_TYPES
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.last_mlp import last_layer

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "vocab_size": VOCAB, "pad_token_id": MASK, "bos_token_id": 0, "eos_token_id": STOP}
EXPERTS = {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_the_needed_states_and_their_gradient_are_those_of_a_whole_pass(model_type):
    config = AutoConfig.for_model(model_type, **SIZES, **EXPERTS if "moe" in model_type else {})
    model = DiffusionLM(AutoModelForCausalLM.from_config(config), None, make_model("bidirectional").spec)
    checkpoint_activations(model.backbone)
    model.train().switch_dropout_off()
    ids, needed = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]]), torch.tensor([1, 4, 7])
    computed = []
    last_layer(model.backbone).mlp.register_forward_hook(lambda _, x, y: computed.append(int(y.any(-1).sum())))
    some, whole = (model.padded_states(ids, needed=each).flatten(0, 1)[needed] for each in (needed, None))
    assert computed == [3, 10]
    torch.testing.assert_close(some, whole)
    torch.testing.assert_close(
        *(gradient(model.token_logits(each)[:, 0].sum(), model.backbone) for each in (some, whole))
    )
