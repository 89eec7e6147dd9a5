import peft
import pytest
import torch
from torch.testing import assert_close

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.lora import add_lora


def test_default_targets_are_every_projection_and_no_router(family):
    targets = "all-linear" if family.name == "llada_moe" else None  # It means the same.
    model = load_model(family.folder, **family.options)
    before = {name: tensor.clone() for name, tensor in model.backbone.state_dict().items()}
    add_lora(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    after = model.backbone.merge_and_unload().state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    matrices = {name for name, tensor in before.items() if ".layers." in name and tensor.ndim > 1}
    assert changed == {name for name in matrices if not name.endswith("mlp.gate.weight")}


@pytest.mark.parametrize("family", ["llada", "llada_moe", "llada2"], indirect=True)
def test_every_adapter_gets_a_float32_gradient_on_a_bfloat16_base(family, adapt):
    model = adapt(load_model(family.folder, dtype="bfloat16", **family.options), dropout=0.5)
    assert torch.equal(model.logits(family.ids), model.logits(family.ids))
    model.train()
    logits = model.logits(family.ids)
    assert not torch.equal(model.logits(family.ids), logits)
    logits.float().square().mean().backward()
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == ("lora_" in name)
        assert not parameter.requires_grad or (parameter.dtype == torch.float32 and parameter.grad.any()), name


def test_adapters_on_bfloat16_give_pefts_gradients_and_keep_less(stock_folder, adapt):
    folder, _ = stock_folder()
    ours, stock = (load_model(folder, attention="bidirectional", dtype="bfloat16") for _ in range(2))
    stock.backbone = peft.get_peft_model(stock.backbone, adapt(ours).backbone.active_peft_config)
    stock.backbone.load_state_dict(ours.backbone.state_dict())

    def backward(model):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits = model.logits(torch.arange(256).view(8, 32) % 11)
        logits.float().square().mean().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]), sum(kept.values())

    (gradient, size), (expected, stock_size) = backward(ours), backward(stock)
    assert (gradient - expected).norm() < 0.03 * expected.norm()
    assert size < 0.8 * stock_size


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj", "ff_proj"]), "ff_proj matches nothing.*gate_proj"),
        (peft.LoraConfig(target_modules=".*attn_out"), "matches nothing"),
        (peft.LoraConfig(modules_to_save=["head"]), "head matches nothing"),
        (peft.LoraConfig(target_modules=["lm_head"]), "share one matrix"),
        (peft.LoraConfig(target_modules=["mlp"]), "do not fit"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(init_lora_weights="olora"), "olora"),
        (peft.LoraConfig(layer_replication=[(0, 2), (0, 2)]), "option layer_replication"),
        (peft.LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "option alora_invocation_tokens"),
        (peft.LoraConfig(trainable_token_indices=[99]), "do not fit"),
        (peft.IA3Config(), "Only LoRA"),
    ],
)
def test_bad_settings_are_refused(stock_folder, config, message):
    model = load_model(stock_folder(tie_word_embeddings=True, attention_bias=True)[0], attention="bidirectional")
    with pytest.raises(UserError, match=message):
        add_lora(model, config)


@pytest.mark.parametrize("name", ["llada", "llada2"])
def test_adapters_on_a_4_bit_base(published, adapt, tmp_path, name):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    checkpoint = published(name)
    exact = load_model(checkpoint.folder, **checkpoint.options).logits(checkpoint.ids)
    model = load_model(checkpoint.folder, load_in_4bit=True, **checkpoint.options)
    assert isinstance(model.backbone.model.layers[0].self_attn.k_proj, bitsandbytes.nn.Linear4bit)
    assert 0.7 < torch.cosine_similarity(model.logits(checkpoint.ids).flatten(), exact.flatten(), 0) < 0.9999
    with pytest.raises(UserError, match="only be saved as an adapter"):
        save_model(model, tmp_path / "full")
    for stage in range(2):
        start = model.logits(checkpoint.ids)
        logits = adapt(model, seed=stage).logits(checkpoint.ids)
        logits.square().mean().backward()
        assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
        with model.backbone.disable_adapter():
            assert_close(model.logits(checkpoint.ids), start)
        save_model(model, tmp_path / str(stage))
        model = load_model(tmp_path / str(stage))
        assert_close(model.logits(checkpoint.ids), logits, atol=5e-4, rtol=0)
    export_model(str(tmp_path / "1"), tmp_path / "export")
    unquantised = load_model(tmp_path / "1", load_in_4bit=False)
    assert_close(load_model(tmp_path / "export").logits(checkpoint.ids), unquantised.logits(checkpoint.ids))
