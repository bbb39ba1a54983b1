import os
import shutil
import tempfile
from pathlib import Path

import pytest
from container import IMAGES
from node import Node

os.umask(0o022)


@pytest.fixture
def node():
    # Not tmp_path, whose parent is closed to the containers' users.
    directory = Path(tempfile.mkdtemp(dir=IMAGES.parent))
    directory.chmod(0o755)
    node = Node(directory)
    yield node
    node.close()
    shutil.rmtree(directory)
