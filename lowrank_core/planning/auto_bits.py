"""Chooses the budget for `"bits": "auto"`. It is plain Python on readings that all ranks share, so all decide alike."""

import math
from collections import deque

from lowrank_core.links.gauge import Reading, total

FEWEST_BITS, FEWEST_LOCAL_BITS = 0.32, 0.016
"""The lowest budgets whose cost in tokens has been measured: at every step, and with local steps."""
WINDOW, SHORT_WINDOW, SETTLING = 8, 3, 2
"""In steps. The first readings after a change are still those of the old budget."""
MUCH_WAITING, URGENT_WAITING = 0.12, 0.3
"""As shares of the work. The budget falls after a window of the first, or after a short window of the second."""
LEAST_RISE, LEAST_FALL = 1.25, 0.85
CAUTION, MEMORY = 0.8, 1000
"""For so many steps, a rise stays at this share of the link's load that has last proved too much."""


class AutoBits:
    def __init__(self, fewest: float, most: float) -> None:
        self.fewest, self.most = min(fewest, most), most
        self.basis = Reading()
        """The sum of the readings that the last decision was made from."""
        self._readings: deque[Reading] = deque(maxlen=WINDOW)
        self._overload, self._steps_since_overload = math.inf, 0
        self.begin_anew()

    @property
    def is_overloaded(self) -> bool:
        return self.basis.waiting > MUCH_WAITING * self.basis.work and self.basis.headroom < 1

    @property
    def has_settled(self) -> bool:
        """Return whether `basis` is of a whole window at the present budget."""
        return len(self._readings) == WINDOW

    def begin_anew(self) -> None:
        """Forget the readings so far, because the budget has changed."""
        self._readings.clear()
        self._left_to_skip = SETTLING

    def choose(self, bits: float, reading: Reading) -> float:
        """Return the budget for the next steps, given the present one and one more step's reading."""
        self._steps_since_overload += 1
        if self._left_to_skip:
            self._left_to_skip -= 1
            return bits
        self._readings.append(reading)
        recent = list(self._readings)[-SHORT_WINDOW:]
        if len(recent) == SHORT_WINDOW and all(each.waiting > URGENT_WAITING * each.work for each in recent):
            self.basis = total(recent)
        elif self.has_settled:  # The worst step is left out, since it may have met a checkpoint.
            self.basis = total(sorted(self._readings, key=lambda each: each.waiting)[:-1])
        else:
            return bits
        factor = self._fall() if self.is_overloaded else self._rise()
        return bits if factor == 1 else min(self.most, max(self.fewest, _rounded(bits * factor)))

    def _fall(self) -> float:
        self._overload, self._steps_since_overload = self.basis.transfer / self.basis.work, 0
        return min(self.basis.headroom, LEAST_FALL)

    def _rise(self) -> float:
        factor = self.basis.headroom
        if self._steps_since_overload < MEMORY and self.basis.transfer:
            factor = min(factor, CAUTION * self._overload * self.basis.work / self.basis.transfer)
        return factor if factor >= LEAST_RISE else 1


def _rounded(bits: float) -> float:
    """With two digits, the log gives the budget exactly."""
    return float(f"{bits:.2g}")
