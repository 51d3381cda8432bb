import pytest


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Lightning writes checkpoints where it runs."""
    monkeypatch.chdir(tmp_path)
