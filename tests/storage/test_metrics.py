from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from simple_rl.storage.metrics import Board


def test_the_event_file_is_what_tensorboardx_would_write(tmp_path):
    Board(tmp_path / "tb").add([(1, 1.0, {"stale": 1.0})])
    Board(tmp_path / "tb").add([(3, 2.5, {"policy/loss": 0.25})])
    point = Event(step=3, wall_time=2.5, summary=scalar("policy/loss", 0.25))
    writer = RecordWriter(str(tmp_path / "expected"))
    for event in [Event(file_version="brain.Event:2"), point]:
        writer.write(event.SerializeToString())
    writer.close()
    [ours] = (tmp_path / "tb").iterdir()
    assert ours.read_bytes() == (tmp_path / "expected").read_bytes()
