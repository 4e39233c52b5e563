import itertools
import threading
from contextlib import closing

import pytest

from pidnet_deploy.prediction.threads import BackgroundReader


def test_a_file_is_read_only_a_few_frames_ahead():
    read = []
    with closing(BackgroundReader((read.append(n) or n for n in range(300)), live=False)) as reader:
        for expected, n in enumerate(reader):
            assert n == expected
            assert len(read) - n <= 6
    assert (len(read), reader.dropped) == (300, 0)


def test_a_live_reader_keeps_only_the_newest_item_and_then_raises_its_error():
    exhausted = threading.Event()

    def items():
        yield from range(50)
        exhausted.set()
        raise ValueError("lost")

    with closing(BackgroundReader(items(), live=True)) as reader:
        exhausted.wait()
        received = iter(reader)
        assert (next(received), reader.dropped) == (49, 49)
        with pytest.raises(ValueError, match="lost"):
            next(received)


def test_closing_stops_a_reader_whose_queue_is_full():
    full, stopped = threading.Event(), threading.Event()

    def items():
        try:
            for n in itertools.count():
                if n == 4:
                    full.set()
                yield n
        finally:
            stopped.set()

    with closing(BackgroundReader(items(), live=False)):
        full.wait()
    assert stopped.wait(10)
