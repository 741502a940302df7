import os
import re
from pathlib import Path

import pytest


@pytest.fixture
def folder(request):
    """One that all ranks share."""
    return Path(os.environ["RANKS_FOLDER"], re.sub(r"\W", "_", request.node.name))
