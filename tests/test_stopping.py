import signal
import subprocess
import sys

import pytest

from megatron_ernie.stopping import catch_stop_signals

PRESS_TWICE = """
import signal, time
from megatron_ernie.stopping import catch_stop_signals

with catch_stop_signals() as stop:
    for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(number)
    print(stop.reason, flush=True)
    time.sleep(1.1)
    signal.raise_signal(signal.SIGTERM)
    print("patient", flush=True)
    signal.raise_signal(signal.SIGINT)
    print("deaf")
"""


def test_only_a_later_ctrl_c_ends_the_process_at_once():
    result = subprocess.run([sys.executable, "-c", PRESS_TWICE], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split(), result.stderr) == (-signal.SIGINT, ["SIGINT", "patient"], "")


@pytest.mark.parametrize(("handler", "reason"), [(signal.SIG_DFL, "SIGHUP"), (signal.SIG_IGN, None)])
def test_a_terminal_that_closes_asks_to_stop_except_under_nohup(handler, reason):
    before = signal.signal(signal.SIGHUP, handler)
    with catch_stop_signals() as stop:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert stop.reason == reason
