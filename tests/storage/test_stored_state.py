import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from trainctl.storage import tensors
from trainctl.storage.files import from_yaml, to_yaml
from trainctl.utils.errors import InputError

keys = st.sampled_from(["a", "$tensor", "$dict", "a/b", ""]) | st.integers() | st.tuples(st.integers())
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner) | st.sets(st.integers()),
    max_leaves=12,
)


@given(trees)
def test_plain_state_comes_back_from_json_as_it_was(tree):
    assert tensors.join(json.loads(json.dumps(tensors.split(tree, "part", {}))), {}) == tree


def test_tensors_and_arrays_come_back_bit_for_bit():
    shared = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tree = {"a/b": shared, "a": {"b": shared[0]}, 3: [torch.randn(3).bfloat16(), torch.empty(0), np.arange(4)[::-1]]}
    found = {}
    Path("state.json").write_text(json.dumps(tensors.split(tree, "part", found)))
    tensors.write({name: tensors.snapshot(tensor) for name, tensor in found.items()}, Path("state.safetensors"))
    back = tensors.read_tree(Path("state.json"), tensors.read([Path("state.safetensors")]))
    assert back[3].pop().tolist() == tree[3].pop().tolist()
    torch.testing.assert_close(back, tree, atol=0, rtol=0)


def test_an_object_is_refused_by_its_place_and_never_pickled():
    with pytest.raises(InputError, match="'part/rng/0', a Generator"):
        tensors.split({"rng": [np.random.default_rng()]}, "part", {})


def test_a_config_reads_back_as_it_was_here_and_in_omegaconf():
    config = {"text": ["1e3", "1.5E-3", "2026-01-31", "no", "12:30", "007", ".e1", "é: #"], "numbers": [1e-8, 1e22, 3]}
    Path("config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert from_yaml(Path("config.yaml")) == OmegaConf.to_container(OmegaConf.load("config.yaml")) == config


def test_a_config_cannot_run_code_or_expand_without_end():
    Path("config.yaml").write_text("a: !!python/object/apply:os.mkdir [marker]\n")
    with pytest.raises(InputError, match="line 1"):
        from_yaml(Path("config.yaml"))
    assert not Path("marker").exists()
    nested = []
    nested += [nested, nested]
    Path("config.yaml").write_text(yaml.safe_dump({"a": nested}))
    with pytest.raises(InputError, match="expands to more than"):
        from_yaml(Path("config.yaml"))
