import signal
import subprocess
import sys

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
