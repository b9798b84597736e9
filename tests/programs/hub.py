"""Published models, for the tests that need a network."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


def weights_of(model):
    """Skips the test if the hub cannot be reached."""
    try:
        return Path(hf_hub_download(model, "model.safetensors"))
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):
            raise  # The hub answered, so the network is there.
        pytest.skip(f"no network to download {model}: {error.__cause__}")
