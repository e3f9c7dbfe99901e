from contextlib import closing

import numpy as np
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from simple_rl.storage.metrics import Board, by_real_steps, histograms


def test_the_event_file_is_what_tensorboardx_would_write(tmp_path):
    row = {"mode": "policy", "real_steps": 3, "seconds": 0.25}
    for began, shown in [(1.0, row | {"stale": 1.0}), (2.25, row)]:
        with closing(Board(tmp_path / "tb", by_real_steps(began))) as board:
            board.add_rows([shown])
    point = Event(step=3, wall_time=2.5, summary=scalar("policy/seconds", 0.25))
    writer = RecordWriter(str(tmp_path / "expected"))
    for event in [Event(file_version="brain.Event:2"), point]:
        writer.write(event.SerializeToString())
    writer.close()
    [ours] = (tmp_path / "tb").iterdir()
    assert ours.read_bytes() == (tmp_path / "expected").read_bytes()


def test_a_histogram_on_paper():
    found = histograms(
        {"a": np.array([0, 0.5, 1, 29.5, 30]), "flat": np.ones(3), "none": np.ones(0)}
    )
    assert found["a"]["bucket_limit"] == list(range(1, 31))
    assert found["a"]["bucket"] == [3, *[0] * 28, 2]
    assert (found["a"]["sum"], found["flat"]["bucket"], len(found)) == (61, [3], 2)
