"""OmegaConf's configs are plain values."""

import pytest
from omegaconf import OmegaConf

import shardkeep as sk

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("template", [None, {}, OmegaConf.create({"rate": 0, "gone": 1})])
def test_a_config_keeps_its_interpolations(path, template):
    saved = OmegaConf.create({"rate": 0.1, "optim": {"lr": "${rate}", "betas": [1, 2]}, "x": "???"})
    sk.save({"config": saved}, path)
    sk.load(state := {"config": template}, path)
    assert OmegaConf.to_yaml(state["config"]) == OmegaConf.to_yaml(saved)
    assert state["config"].optim.lr == 0.1


class Configured:
    def __init__(self, config):
        self.config = config

    def state_dict(self):
        return {"config": self.config}

    def load_state_dict(self, state):
        self.config = state["config"]


@pytest.mark.parametrize("text", ["???", "${hydra:run.dir}", "${oc.env:UNSET}", "${own:1}"])
def test_nothing_is_resolved(path, text):
    sk.save({"run": Configured(OmegaConf.create({"x": text, "n": 1}))}, path)
    sk.load({"run": (run := Configured(OmegaConf.create({"x": text})))}, path)
    assert OmegaConf.to_container(run.config) == {"x": text, "n": 1}


def test_a_node_of_a_larger_config_is_saved_with_its_values(path):
    sk.save({"betas": OmegaConf.create({"first": 0.9, "betas": ["${first}", 1]}).betas}, path)
    assert list(sk.read(path)["betas"]) == [0.9, 1]


@pytest.mark.parametrize("text", ["${eval:'1'}", "a ${ eval :1}", "${${x}:1}", "${now:${eval:1}}"])
def test_a_call_of_the_programs_resolver_needs_consent(path, text):
    sk.save({"config": OmegaConf.create({"x": "eval", "y": text})}, path)
    with pytest.raises(sk.ArgumentError, match=r"'config'.*resolver.*allow_pickle"):
        sk.read(path)
    assert OmegaConf.to_container(sk.read(path, allow_pickle=True)["config"])["y"] == text
