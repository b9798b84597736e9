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
