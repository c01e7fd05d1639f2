"""The signals that a rank's watchdog hears of."""

import signal

from ds_dflash.distributed.stop_requests import STOP_SIGNALS, StopRequests


def test_a_sigterm_right_behind_another_signal_is_not_lost():
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    wakeup = signal.set_wakeup_fd(-1)
    try:
        requests = StopRequests()
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
        assert [requests.poll() for _ in range(3)] == [signal.SIGUSR1, signal.SIGTERM, 0]
    finally:
        signal.set_wakeup_fd(wakeup)
        for number, handler in handlers.items():
            signal.signal(number, handler)
