from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from benchmarks.harness import network
from benchmarks.harness.cluster import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def ranks():
    """`ranks(3)` is three processes on one machine, which the module's later tests use again."""
    clusters = {}

    def cluster(count):
        if count not in clusters or not clusters[count].processes:
            clusters[count] = Cluster(count, timeout=60)
        return clusters[count]

    yield cluster
    for each in clusters.values():
        each.close()


@pytest.fixture(scope="module")
def machines():
    """`machines(2, 2)` is two network namespaces with two ranks each."""
    if not network.available():
        pytest.skip("needs network namespaces: iproute2, and root or unshare -rn")
    clusters = {}
    with ExitStack() as stack:

        def cluster(nodes, node_size):
            key = nodes, node_size
            if key not in clusters or not clusters[key].processes:
                clusters[key] = stack.enter_context(Cluster(*key, stack.enter_context(network.Network(nodes)), 60))
            return clusters[key]

        yield cluster


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the public data and configs in ../shared")
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from pydoc_data.topics import topics

    path = tmp_path_factory.mktemp("text") / "reference.txt"
    path.write_text("\n".join(topics.values())[:120_000], encoding="utf-8")
    return path
