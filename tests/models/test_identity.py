import json
import shutil

import pytest
import torch
from safetensors.torch import load, save_file

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.identity import content_id
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.checkpoints.stored import files_digest, files_fingerprint
from rl_dlm.models.config import ModelConfig


def identify(folder):
    return content_id(ModelConfig(name=str(folder)))


def change_the_last_value(file):
    tensors = load(file.read_bytes())
    max(tensors.values(), key=torch.numel).view(-1)[-1] += 1
    save_file(tensors, file)


def edit_json(file, edit):
    content = json.loads(file.read_text())
    edit(content)
    file.write_text(json.dumps(content))


def test_an_id_follows_the_content_and_not_the_place_or_the_shards(stock_folder, tmp_path):
    folder, stock = stock_folder()
    first = identify(folder)
    stock.save_pretrained(tmp_path / "sharded", max_shard_size=50_000)
    assert identify(tmp_path / "sharded") == first
    edit_json(tmp_path / "sharded/config.json", lambda config: config.update(rms_norm_eps=0.1))
    change_the_last_value(folder / "model.safetensors")
    assert len({first, identify(folder), identify(tmp_path / "sharded")}) == 3


def test_an_adapter_s_id_covers_its_chain_and_moves_with_it(stock_folder, adapt, tmp_path):
    model = load_model(stock_folder(name="project/base")[0], attention="bidirectional")
    save_model(adapt(model), tmp_path / "first")
    save_model(adapt(load_model(tmp_path / "first"), seed=1), tmp_path / "project/second")
    ids = [identify(tmp_path / "project/second")]
    second = (tmp_path / "project").rename(tmp_path / "moved") / "second"
    assert identify(second) == ids[0]
    for folder in (second, second / "merged/0"):
        change_the_last_value(folder / "adapter_model.safetensors")
        ids.append(identify(second))
    edit_json(second / "adapter_config.json", lambda config: config.update(lora_alpha=1))
    assert len({*ids, identify(second)}) == 4


def test_an_adapter_knows_every_value_of_its_base_and_an_older_one_still_loads(stock_folder, adapt, tmp_path):
    base, _ = stock_folder()
    save_model(adapt(load_model(base, attention="bidirectional")), tmp_path / "new")
    older = shutil.copytree(tmp_path / "new", tmp_path / "older")
    recorded = {"name": str(base), "fingerprint": files_fingerprint([base / "model.safetensors"])}
    edit_json(older / "diffusion.json", lambda record: record.update(base=recorded))
    load_model(older)
    change_the_last_value(base / "model.safetensors")
    with pytest.raises(UserError, match="other weights"):
        load_model(tmp_path / "new")
    shutil.copy(stock_folder(name="other", seed=1)[0] / "model.safetensors", base)
    with pytest.raises(UserError, match="other weights"):
        load_model(older)


def test_stored_digests_stay_valid(tmp_path):
    save_file({"weight": torch.arange(6.0).view(2, 3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert files_digest([tmp_path / "model.safetensors"]).startswith("c941a783a3eb248c")
    assert identify(tmp_path).startswith("15369961fb8ded56")
