import os
from unittest import mock

import pytest

from benchmarks.harness import stores
from benchmarks.harness.sites import SECRET


@pytest.fixture(autouse=True)
def secret():
    with mock.patch.dict(os.environ, LOWRANK_SECRET=SECRET, AWS_EC2_METADATA_DISABLED="true"):
        yield


@pytest.fixture(scope="session")
def s3_server():
    if not stores.has_server():
        pytest.skip(stores.NO_SERVER)
    with stores.S3Server() as server:
        yield server


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    """An empty store of each kind, for this process."""
    if request.param == "folder":
        yield str(tmp_path / "störe, of a run")
        return
    with mock.patch.dict(os.environ, request.getfixturevalue("s3_server").environment):
        yield f"s3://{stores.BUCKET}/{tmp_path.name}"
