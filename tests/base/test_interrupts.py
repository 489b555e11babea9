import signal

import pytest

from lightning_hetero.base.interrupts import deferred_interrupt


@pytest.mark.parametrize("presses", [1, 3])
def test_a_first_ctrl_c_waits_for_the_end_of_the_block_and_a_second_does_not(presses):
    done = []

    def work():
        with deferred_interrupt():
            for number in range(presses):
                signal.raise_signal(signal.SIGINT)
                done.append(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert done == [0]
