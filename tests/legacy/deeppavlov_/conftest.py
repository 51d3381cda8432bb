import os

import pytest

os.environ["DP_SKIP_NLTK_DOWNLOAD"] = "TRUE"  # Or importing its models downloads data.


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
