"""What a run of sites pays for its store."""

from typing import Any, NamedTuple

from lowrank_core.planning.store_traffic import store_traffic, stored_bytes
from lowrank_core.planning.syncs import SyncPlan

from .choice import Choice
from .estimate import plan_for

HOURS_A_MONTH = 730


class Prices(NamedTuple):
    egress: float
    """For a GB that is downloaded."""
    reads: float
    writes: float
    """Both are for a million requests."""
    storage: float
    """For a GB and a month."""


S3_PRICES = Prices(0.09, 0.4, 5.0, 0.023)
"""Amazon's list prices for S3 Standard in us-east-1, in dollars."""


def store_bill(choice: Choice, given: dict[str, Any], steps: int, prices: Prices) -> dict[str, Any]:
    """The traffic is one site's in an hour. The costs are for all sites and the whole run."""
    work, hardware = choice.work, choice.work.hardware
    plan, sites = plan_for(work.shape, given | choice.settings, work.element_size), hardware.nodes
    assert isinstance(plan, SyncPlan)
    a_step, stored = store_traffic(plan, sites, hardware.node_size), stored_bytes(plan, sites)
    total, hours = a_step.times(sites * steps), steps * choice.estimate.seconds / 3600
    return a_step.times(3600 / choice.estimate.seconds)._asdict() | {
        "stored": round(stored),
        "hours": hours,
        "prices": prices._asdict(),
        "egress_cost": total.downloaded / 1e9 * prices.egress,
        "requests_cost": (total.reads * prices.reads + total.writes * prices.writes) / 1e6,
        "storage_cost": stored / 1e9 * hours / HOURS_A_MONTH * prices.storage,
    }
