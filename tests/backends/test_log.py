"""The logger, and the ranges in a profile."""

import logging
import re
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
import torch

from tests.layouts import probe, train
from tests.local_steps.common import local

COMMON = {"reduce in node", "vote", "wait for nodes", "update", "gather weights"}
PHASES = {probe: COMMON | {"project", "encode", "check replicas"}, local: COMMON | {"send sync", "land sync"}}


def logged_at(level):
    logger, handler = logging.getLogger("lowrank"), BufferingHandler(100)
    logger.addHandler(handler)
    logger.setLevel(level)
    train(probe("ddp"), range(2))
    logger.removeHandler(handler)
    logger.setLevel(logging.INFO)
    return [record.getMessage() for record in handler.buffer]


def test_a_script_chooses_what_the_logger_says(ranks):
    first, second = ranks(2).run(logged_at, logging.DEBUG)
    assert first[0].startswith("lowrank is on") and len(first) == 3
    assert [message.split(" in ")[0] for message in second] == ["Rank 1 took step 1", "Rank 1 took step 2"]
    assert ranks(2).run(logged_at, logging.WARNING) == [[], []]


def ranges_of(make):
    trainee = make("ddp", 2, check_every=1)
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        train(trainee, range(3))
        trainee.close()
    return {event.name.removeprefix("lowrank::") for event in profile.events() if event.name.startswith("lowrank::")}


@pytest.mark.slow
@pytest.mark.parametrize("make", PHASES, ids=["every step", "local steps"])
def test_a_profile_names_the_phases_of_a_step_as_the_docs_do(ranks, make):
    found = ranks(4).run(ranges_of, make)[0]
    documented = re.findall(
        r"`lowrank::([\w ]+)`", (Path(__file__).parents[2] / "docs/internals/method.md").read_text("utf-8")
    )
    assert PHASES[make] | {"exchange"} == found and found <= set(documented)
