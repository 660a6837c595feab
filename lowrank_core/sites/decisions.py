"""What the next commit says. These are pure functions of the last commit, and of what a site has seen since."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from lowrank_core.method.outliers import find_outliers

from .records import Commit, Member, Offer, Slot, Wish


def admit(head: Commit, tickets: Sequence[Member]) -> Commit:
    """Return the commit after `head` that admits these tickets, and has no sync."""
    members = {member.site: member for member in head.members}
    for ticket in tickets:
        before = members.get(ticket.site, ticket)
        members[ticket.site] = replace(ticket, tokens=before.tokens, step=before.step)
    state = head.step, head.buffers, head.averages, head.is_level
    return Commit(head.number + 1, head.digest, *state, head.tickets + len(tickets), tuple(members.values()))


def next_slots(head: Commit) -> tuple[Slot, Slot]:
    return Slot(True, head.averages), Slot(False, head.step + 1)


def absent(draft: Commit, slot: Slot, offers: Mapping[int, Offer], parts: int) -> list[Member]:
    """Return the members that this slot is still waiting for.

    An average waits for all, until the others have trained for two more rounds. They evidently do not end here.
    """
    due = [member for member in draft.members if member.is_due(slot)]
    ends = [member.wish.until or 0 for member in due if member.process in offers]
    if slot.is_average and ends and draft.step > min(ends) + 2 * parts:
        return []
    return [member for member in due if member.process not in offers]


def decide(draft: Commit, slot: Slot, offers: Mapping[int, Offer], parts: int) -> Commit:
    """Add a sync to what `admit` has given. Whoever is still absent is not waited for again."""
    dropped = absent(draft, slot, offers, parts)
    members = [replace(member, is_present=False) if member in dropped else member for member in draft.members]
    offered = {member.process: offers[member.process] for member in members if _offers(member, offers)}
    places = find_outliers([offer.norm for offer in offered.values()], [offer.limit for offer in offered.values()])
    outliers = tuple(process for place, process in enumerate(offered) if place in places)
    sound = {process: offer for process, offer in offered.items() if process not in outliers}

    scale = _share_of_the_work(members, offered, draft.step - parts, slot)
    tokens = sum(max(offer.tokens, 1.0) for offer in sound.values())
    weights = {process: scale * max(offer.tokens, 1.0) / tokens for process, offer in sound.items()}
    versions = {(offer.version, offer.fingerprint) for offer in offered.values()}
    return replace(
        draft,
        step=draft.step + (not slot.is_average),
        buffers=next((offer.buffers for offer in sound.values() if offer.buffers), draft.buffers),
        averages=draft.averages + slot.is_average,
        is_level=slot.is_average,
        members=tuple(_after(member, offered.get(member.process), member.process in sound, slot) for member in members),
        slot=slot,
        weights=tuple(weights.items()),
        norm=sum(weights[process] * offer.norm for process, offer in sound.items()),
        outliers=outliers,
        replicas_differ=len(versions) > len(dict(versions)),
    )


def _offers(member: Member, offers: Mapping[int, Offer]) -> bool:
    return member.is_present and member.process in offers


def _share_of_the_work(members: Sequence[Member], offered: Mapping[int, Offer], round_ago: int, slot: Slot) -> float:
    """Return what the weights of a sync add up to. That is 1, unless other members send the same steps' work apart.

    A site that is ending sends its last round in an average, and those that train on send theirs in their syncs.
    """
    sent = apart = 0.0
    for member in members:
        rate = member.report.tokens_a_step / (member.report.step or 1.0)
        until, is_ending = member.wish.until, member.wish.is_synchronizing
        if member.process in offered:
            sent += rate
        elif member.is_present and (until is None if slot.is_average else is_ending and (until or 0) > round_ago):
            apart += rate
    return sent / (sent + apart) if sent else 1.0


def _after(member: Member, offer: Offer | None, has_counted: bool, slot: Slot) -> Member:
    if offer is None:
        return member
    wish, step = (Wish(stream=member.wish.stream), member.step) if slot.is_average else (member.wish, slot.number)
    return replace(member, wish=wish, step=step, report=offer.report, tokens=member.tokens + has_counted * offer.tokens)
