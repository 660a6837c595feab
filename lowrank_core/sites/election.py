"""Which site is the hub. Every site works it out for itself, from the cards of one quorum."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Card:
    """What a site tells the others through the lighthouse."""

    id: str
    """Another for each start of a site."""
    name: str
    address: list[Any]
    facts: dict[str, Any]
    """On which sites must agree."""
    run: float | None
    """When the run that it has the state of was founded. None for a fresh site."""
    held: int
    released: int
    term: int
    """Each election begins a higher one."""
    is_hub: bool
    is_cut_off: bool
    """Whether it has failed to reach this term's hub."""
    may_lead: bool
    """Not if it is fresh, and has seen that there is a run."""

    @property
    def seniority(self) -> tuple[bool, str]:
        return self.term > 0, self.id


def sitting_hub(cards: Sequence[Card]) -> Card | None:
    return max((card for card in cards if card.is_hub), key=lambda card: (card.term, card.id), default=None)


def successor(cards: Sequence[Card]) -> Card | None:
    """The one with the longest log."""
    able = [card for card in cards if card.may_lead]
    return max(able, key=lambda card: (card.held, card.run is not None, card.id), default=None)


def usurper(hub: Card, cards: Sequence[Card]) -> Card | None:
    """If most sites cannot reach the hub, one of them takes its place, provided that it lacks nothing."""
    of_the_run = [card for card in cards if card.run == hub.run]
    cut_off = [card for card in of_the_run if card.is_cut_off and card.term == hub.term]
    best = successor(cut_off)
    return best if best and 2 * len(cut_off) > len(of_the_run) and best.held >= hub.released else None


def prevailing_kind(sites: Sequence[tuple[str, str, bool]]) -> str:
    """Of (id, kind, is_hub) for all sites at a lighthouse: the kind that has a hub, or else the most sites."""
    counts = Counter(kind for _, kind, _ in sites)
    return max(sites, key=lambda site: (site[2], counts[site[1]], site[0]))[1]
