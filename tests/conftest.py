import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.harness import network
from benchmarks.harness.cluster import Cluster

EXPECTED_SKIPS = ("needs a GPU", "needs the public data and configs in ../shared")
LONG = (
    r"3x2",
    r"(ddp|zero1)-2x2",
    r"\[(fsdp1|fsdp2|zero2)-1\]",
    r"^test_any_calls_on_two_models.*\[6-",
    r"^test_own_count_and_plan_agree.*-3-1\]",
    r"^test_a_second_optimizer_trains.*\[adamw-True-(plain|flat|zero3)",
    r"^test_the_planner_has_the_counts.*\[1b-",
    r"^test_a_rank_of_7b.*\[zero",
    r"^test_(resume_is_bit|replicas_are_bit|with_the_shipped_defaults|fp16_skips).*[\[-](fsdp1|zero2)-2x2",
    r"^test_(resume_through_distributed|bf16_loses_no_small).*\[fsdp1-2x2",
    r"^test_(muon_follows_the_reference_and|bf16_follows_fp32).*\[2x2-(fsdp1|zero)",
    r"^test_any_calls_on_two_models.*\[4-plain",
    r"^test_no_fault_one_wait.*\[(published|local muon|local sgd)-resident",
    r"^test_with_the_shipped_defaults.*\[adam-(fsdp1|zero3)",
    r"^test_fsdp2_variants\[compiled-flat",
    r"^test_saving_against_the_stock_twin\[zero3",
    r"^test_it_saves_bytes_follows_stock.*grpo-zero3",
    r"^test_(kills_at_random_moments|trainer_sends_what_lowrank_train_does)",
    r"^test_its_checkpoints_load_without_it.*\(1, 2, 2\)",
    r"^test_the_same_in_a_thousand",
    r"^test_no_fault_one_wait.*(-resident-(3 nodes|1 nodes)|\[(adam|muon|published|local sgd)-offload-(3|2) nodes)",
    r"^test_with_nothing_compressed_a_script.*-[345]\]",
    r"^test_with_compression_it_follows_the_reference.*-1\]",
    r"^test_experts_get_the_norms.*\[(adam|copies in a node)\]",
    r"^test_reading_and_torchs_clipping.*\[hybrid\]",
    r"^test_(elastic_torchrun|the_deepspeed_launcher|a_128k_vocabulary)",
)
"""Costly tests, most of which repeat others on one more layout. .ci/run has no time for them."""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--strict-skips", action="store_true", help="fail a test that skips for an unexpected reason")


def pytest_configure(config):
    if config.pluginmanager.hasplugin("hypothesispytest"):  # The machines that run scripts/gpu need not have it.
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
        settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test that is asked for by name, or by -k or -m, runs whatever its tier."""
    for item in items:
        if any(re.search(pattern, item.name) for pattern in LONG):
            item.add_marker(pytest.mark.long)
            item.add_marker(pytest.mark.slow)
    if config.getoption("--all") or config.option.keyword or config.option.markexpr or "::" in str(config.args):
        return
    later = {item for item in items if item.get_closest_marker("slow") or item.get_closest_marker("stacks")}
    config.hook.pytest_deselected(items=list(later))
    items[:] = [item for item in items if item not in later]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_unexpected((yield), collector.config)


def _failed_if_unexpected(report, config):
    if report.skipped and config.getoption("--strict-skips") and not str(report.longrepr[-1]).endswith(EXPECTED_SKIPS):
        report.outcome, report.longrepr = "failed", f"An unexpected skip: {report.longrepr[-1]}"
    return report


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
