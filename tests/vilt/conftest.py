import pytest

from tests.vilt.vilt_support import save_hub


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """Holds `vilt`, `vit` and `bert`, as `save_pretrained` writes them."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("hub")
    save_hub(folder)
    return folder
