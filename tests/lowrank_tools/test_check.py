import json
from contextlib import redirect_stdout
from io import StringIO
from unittest import mock

from lowrank_core.method import lift as method
from lowrank_tools.cli import main
from lowrank_tools.training.backends import BACKENDS


def check(*flags):
    with redirect_stdout(StringIO()) as printed:
        status = main(["check", "--json", *flags])
    return status, printed.getvalue()


def test_verifies_every_back_end_and_measures_both_links(machines):
    status, printed = machines(2, 2).run(check)[0]
    result = json.loads(printed.splitlines()[-1])
    assert status == 0 and tuple(result["distance_from_reference"]) == BACKENDS
    assert result["links"].keys() == {"inside a node", "between nodes"}


def check_with_a_faulty_lift():
    def lift(rows, left, right, step_size, decay, stock=method.lift):
        stock(rows, left, right, 1.02 * step_size, decay)

    with mock.patch.object(method, "lift", lift):
        return check("--backend", "fsdp2")


def test_notices_a_device_that_is_two_percent_off(ranks):
    (status, printed), (other, _) = ranks(2).run(check_with_a_faulty_lift)
    assert status == other == 1 and "DOES NOT FOLLOW" in printed
