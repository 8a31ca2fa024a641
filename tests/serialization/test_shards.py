import io
import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict

import minidl
from minidl.serialization import CheckpointError

STATE = {f"layer{number}.weight": torch.full((4,), float(number)) for number in range(5)}


def sharded(folder, safe=True):
    folder.mkdir(exist_ok=True)
    save_torch_state_dict(STATE, folder, max_shard_size=32, safe_serialization=safe)
    (index,) = folder.glob("*.index.json")
    return index


def values(state):
    return {key: tensor.tolist() for key, tensor in state.items()}


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "torch.save"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_gives_the_tensors_of_all_its_shards(tmp_path, safe, encoding, backend):
    index = sharded(tmp_path, safe)
    index.write_text(index.read_text(), encoding)
    loaded = minidl.load(index, map_location=backend)
    assert values(loaded) == values(STATE) and loaded["layer4.weight"].device == minidl.device(backend)


def test_the_files_may_be_links_as_in_the_hubs_cache(tmp_path):
    index = sharded(tmp_path / "snapshot")
    for number, file in enumerate(list(index.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert values(minidl.load(index)) == values(STATE)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "..\\outside", "C:outside", "sub/../../outside", "a\0"])
def test_a_shard_is_named_inside_the_folder(tmp_path, name):
    minidl.save({"w": minidl.ones(1)}, tmp_path / "outside")
    index = sharded(tmp_path / "model")
    index.write_text(json.dumps({"weight_map": {"w": name.format(tmp_path)}}))
    with pytest.raises(CheckpointError, match="index's own folder"):
        minidl.load(index)


@pytest.mark.parametrize(
    "document, message",
    [
        ({"weight_map": {"w": "absent"}}, "'absent' is missing"),
        ({"weight_map": {"w": ".."}}, "'..' is missing"),
        ({"weight_map": {"w": "model-00001-of-00003.safetensors"}}, "lacks the tensor 'w'"),
        ({"weight_map": {"w": "pointer"}}, "shard 'pointer'.*Git LFS"),
        ({"weight_map": {"w": "model.safetensors.index.json"}}, "it is JSON"),
        ({"weight_map": {"w": 1}}, "no index of shards"),
        ({"architectures": []}, "no index of shards"),
    ],
)
def test_a_bad_index_is_refused_with_its_cause(tmp_path, document, message):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (index := sharded(tmp_path)).write_text(json.dumps(document))
    with pytest.raises(CheckpointError, match=message):
        minidl.load(index)


def test_an_index_needs_its_path(tmp_path):
    with pytest.raises(CheckpointError, match="its own path"):
        minidl.load(io.BytesIO(sharded(tmp_path).read_bytes()))
