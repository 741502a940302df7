import os
import re
from pathlib import Path

import pytest
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


@pytest.fixture(autouse=True)
def without_an_earlier_zero3():
    """Its config would have transformers partition every model that is built."""
    unset_hf_deepspeed_config()


@pytest.fixture
def folder(request):
    """One that all ranks share."""
    return Path(os.environ["RANKS_FOLDER"], re.sub(r"\W", "_", request.node.name))
