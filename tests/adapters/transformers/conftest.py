import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """The Trainer makes its output folder where it runs."""
    monkeypatch.chdir(tmp_path)
