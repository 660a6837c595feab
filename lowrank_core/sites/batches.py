"""Counts what a site trains on, and notices if another site reads the same batches in the same order."""

from collections import deque
from collections.abc import Iterable

from torch import Tensor

from lowrank_core.comm.replicas import checksum
from lowrank_core.errors import LowRankError

from .records import Member, digest

STEPS, REMEMBERED = 8, 4096


class Batches:
    def __init__(self, site: str) -> None:
        self._site = site
        self.own_steps = 0
        self.are_dealt = False
        """Whether lowrank shares a stream out among the sites, which may then read each other's shares in turn."""
        self.checksums: tuple[int, ...] = ()
        """They are of this process's first `STEPS` steps, and of its last."""
        self._of_step: Tensor | None = None
        self._recent: deque[int] = deque(maxlen=STEPS)
        self._own: dict[int, None] = {}
        self._older: dict[int, str] = {}
        """Those of sites that were there before this one. Of two that read the same, the later one stops."""
        self._has_had_tokens = False

    def add(self, inputs: Tensor | None) -> None:
        if inputs is not None and self._of_step is None and inputs.numel():
            self._of_step = checksum(inputs)

    def take(self) -> int | None:
        """Return a checksum of this rank's first micro-batch of the step."""
        of_step, self._of_step = self._of_step, None
        return None if of_step is None else int(of_step)

    def note_own_step(self, of_step: int | None, tokens: float) -> None:
        """Under `enable`, lowrank comes to a model during its first forward pass, too late to count that."""
        self.own_steps += 1
        self._has_had_tokens |= tokens > 0
        if not self._has_had_tokens and self.own_steps > 1:
            raise LowRankError(
                "lowrank could not count this site's tokens, as happens if the whole model is compiled, or not called "
                "with a tensor. Set 'site_tokens' to the tokens of one step, over all of the site's ranks."
            )
        if of_step is None or self.are_dealt or self.own_steps == 1:
            return
        self._recent.append(of_step)
        if len(self._recent) == STEPS and len(set(self._recent)) > STEPS // 2:  # A constant input tells nothing.
            newest = int(digest(str(list(self._recent)).encode())[:15], 16)
            self.checksums = (*self.checksums[:1], newest)
            self._own[newest] = None

    def compare(self, members: Iterable[Member], process: int) -> None:
        """A site may go on from the checkpoint of one that has left, and then reads that one's last batches again."""
        for member in (each for each in members if each.site != self._site and each.process < process):
            its = member.report.batches if member.is_present and self.own_steps > STEPS else member.report.batches[:1]
            self._older |= dict.fromkeys(its, member.site)
            self._require_others(each for each in its if each in self._own)
        self._require_others(each for each in self.checksums if each in self._older)
        for remembered in (self._own, self._older):
            while len(remembered) > REMEMBERED:
                del remembered[next(iter(remembered))]

    def _require_others(self, common: Iterable[int]) -> None:
        for each in common:
            raise LowRankError(
                f"This site reads the same batches as the site {self._older[each]!r}, and so adds nothing to the run. "
                "Shuffle its data with the seed optimizer.site_seed, or give it data of its own."
            )
