import shutil

import pytest

from tests.text.text_support import LABELS, TEXT, save_text_hub


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    pytest.importorskip("transformers", reason="needs the finetune extra")
    folder = tmp_path_factory.mktemp("hub")
    save_text_hub(folder)
    return folder


@pytest.fixture(autouse=True)
def files(project, hub):
    shutil.copytree(hub, project, dirs_exist_ok=True)
    (project / "text.txt").write_text(TEXT)
    (project / "labels.csv").write_text(LABELS)
