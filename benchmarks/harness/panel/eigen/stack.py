"""The rule for a stack of matrices of one shape. Whatever is a node's own has the nodes as its first axis."""

import torch
from torch import Tensor

from lowrank_core.method.drift import drift

from .bases import TrackedBasis
from .constants import Constants
from .energies import CODE_BITS, Energies
from .tiles import BITS_A_TILE, SIDE, Tiles, average_signs, bits_of_signs

ENERGY_EVERY, TURN_EVERY = 4, 2
ROW_MEMORY, ROW_FLOOR = 20, 0.01
FIRST_STEPS = 6
"""These send all statistics, and turn every column."""


class Stack:
    def __init__(
        self, shape: tuple[int, int, int], nodes: int, is_table: bool, bits: float, constants: Constants
    ) -> None:
        """`bits` are for one matrix and step. The rows of a table are tokens, which are not rotated."""
        count, *lengths = shape
        self._constants, self._is_table, self._steps = constants, is_table, 0
        self.bits_sent = 0
        sides = (1,) if is_table else (0, 1)
        strong = max(SIDE, SIDE * round(constants.strong_share * min(lengths) / SIDE))
        self._energies = [Energies(nodes, count, length) for length in lengths]

        rotated = sum(lengths[side] for side in sides)
        bits -= CODE_BITS * sum(lengths) / ENERGY_EVERY
        bits_a_column = (rotated + len(sides) * (8 - strong / 2)) / TURN_EVERY
        columns = min(strong, constants.bases_share * bits / bits_a_column)
        self._bases = {side: TrackedBasis(nodes, count, lengths[side], strong, columns) for side in sides}
        self._tiles = Tiles(*shape, each_step=round((bits - columns * bits_a_column) / BITS_A_TILE))

        self.residuals = torch.zeros(nodes, *shape, dtype=torch.bfloat16)
        self._momentum = torch.zeros(shape, dtype=torch.bfloat16)
        self._row_squares = torch.zeros(shape[:2])
        self._waiting = torch.zeros(shape)
        """The mean steps for which an entry's gradient waits. It follows from the tiles' weights."""

    def direction(self, gradients: Tensor, beta1: float) -> Tensor:
        """Turn (nodes, count, m, n) into the update (count, m, n), whose RMS is 1 unless a table drifts."""
        self._steps += 1
        cores = self.rotate(gradients)
        self._learn_energies(cores)
        residuals = cores + self.residuals
        arrived = self._send_due(residuals)
        if self._steps > FIRST_STEPS and self._steps % (ENERGY_EVERY // 2) == 0:
            self._exchange_energies(self._steps % ENERGY_EVERY // (ENERGY_EVERY // 2))
        momentum, direction = self._precondition(arrived, beta1)
        direction = self.rotate(direction, back=True)

        for side, basis in self._bases.items():
            basis.add(cores.mT if side else cores, self._energies[1 - side].values())
        if self._steps <= FIRST_STEPS or self._steps % TURN_EVERY == 0:
            residuals, momentum = self._turn(residuals, momentum)
        self.residuals, self._momentum = residuals.bfloat16(), momentum.bfloat16()
        return direction

    def rotate(self, matrices: Tensor, back: bool = False) -> Tensor:
        for side, basis in self._bases.items():
            matrices = basis.reflectors.rotate(matrices, side, back)
        return matrices

    def _learn_energies(self, cores: Tensor) -> None:
        """The sides take turns, so that a change of the level counts once.

        Only the first steps need their energies before their entries. Later ones go in the same message.
        """
        squares = cores.square()
        for side, energies in enumerate(self._energies):
            whitening = self._energies[1 - side].values(-1)[..., None]
            energies.add(((squares.mT if side else squares) @ whitening)[..., 0] / whitening.shape[1])
            if self._steps <= FIRST_STEPS:
                self._exchange_energies(side)

    def _exchange_energies(self, side: int) -> None:
        constants, (rows, columns) = self._constants, self._energies
        self.bits_sent += self._energies[side].exchange(min(constants.energy_memory, self._steps / 2))
        level = columns.log_of_mean()
        rows.logs += level
        columns.logs -= level
        row_urgency = constants.token_urgency if self._is_table else constants.urgency
        self._tiles.weigh(rows.weights(row_urgency), columns.weights(constants.urgency))
        self._waiting = (1 / self._tiles.rates() - 1) / 2

    def _send_due(self, residuals: Tensor) -> Tensor:
        """Take from `residuals` what each node sends, and return the mean of that."""
        places, waits = self._tiles.take_due()
        rows, columns = (energies.values(0.5) for energies in self._energies)
        width = columns.shape[1]
        spreads = rows.gather(1, places // width) * columns.gather(1, places % width) * waits.sqrt()
        flat, everyones = residuals.view(*residuals.shape[:2], -1), places.expand(len(residuals), -1, -1)
        mean, sent = average_signs((flat.gather(2, everyones) / spreads).flatten(1))
        flat.scatter_add_(2, everyones, sent.view_as(everyones) * -spreads)
        self.bits_sent += bits_of_signs(len(mean))
        return torch.zeros_like(flat[0]).scatter_(1, places, mean.view_as(places) * spreads).view_as(self._momentum)

    def _precondition(self, arrived: Tensor, beta1: float) -> tuple[Tensor, Tensor]:
        """Return the new momentum, and the direction in the bases. An entry that waits longer has less momentum."""
        constants, (rows, columns) = self._constants, self._energies
        whole_delay = constants.delay * (beta1 / (1 - beta1) / 2) ** 0.5
        delays = (whole_delay - self._waiting).clamp_(
            constants.least_delay, max(constants.least_delay, self._steps - 1)
        )
        weights = 1 / (1 + delays)
        row_scales = rows.values(-(constants.token_whitening if self._is_table else constants.whitening))[..., None]
        column_scales = columns.values(-constants.whitening)[:, None]
        momentum, size = self._momentum.float(), torch.ones(len(arrived), 1, 1)
        if self._is_table:
            # A head that learns the frequencies of tokens has one strong direction, which whitening would starve.
            drifting = drift(arrived * row_scales, momentum * row_scales)
            column_scales = column_scales + drifting * (1 - column_scales).clamp_min(0)
            size += drifting * (1 / constants.embedding_step_rms - 1)
        ahead = momentum.lerp_(arrived, weights).lerp(arrived, (constants.nesterov * weights).clamp_max_(1))
        direction = ahead.mul_(row_scales).mul_(column_scales)
        if self._is_table:
            self._even_out_tokens(direction)
        rms = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True) / direction[0].numel() ** 0.5
        return momentum, direction.mul_(size / rms.clamp_min(1e-30))

    def _even_out_tokens(self, direction: Tensor) -> None:
        """In place. A token that is seen after a long time is far above its energy, and would take the whole step."""
        squares = self._row_squares.lerp_(direction.square().mean(2), 1 / min(self._steps, ROW_MEMORY))
        floor = ROW_FLOOR * squares.mean(1, keepdim=True)
        direction *= (squares + floor).clamp_min_(1e-30).rsqrt_()[..., None]

    def _turn(self, *states: Tensor) -> list[Tensor]:
        """Turn the bases, and return `states` in the new ones."""
        plain = [self.rotate(state, back=True) for state in states]
        for side, basis in self._bases.items():
            energies = self._energies[side].values()
            self.bits_sent += basis.turn(energies, self._constants.pull, self._steps <= FIRST_STEPS)
        return [self.rotate(state) for state in plain]
