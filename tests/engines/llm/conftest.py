from functools import cache

import pytest
from engines.llm.models import save_backbone


@pytest.fixture(scope="session")
def backbone_factory(tmp_path_factory):
    """A function from an architecture name to the directory of a tiny pretrained model."""
    return cache(lambda architecture: save_backbone(architecture, tmp_path_factory.mktemp(architecture)))
