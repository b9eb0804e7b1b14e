import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary import Writer
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmark.reading.synthetic_runs import encode, scalars
from benchmark.reading.tensorboard_reader import read_events

TAG = "charts/episodic_return"


def write(path, events):
    with path.open("wb") as stream:
        for event in events:
            RecordWriter(stream).write(event.SerializeToString())
    return path


def points(steps, start=100.0):
    return [scalars(step, start + index, {TAG: step}) for index, step in enumerate(steps)]


@pytest.mark.slow
def test_it_reads_what_tensorboard_reads_whatever_the_layout(tmp_path):
    rng = np.random.default_rng(0)
    tags = [TAG, "charts/episodic_length", "charts/episodic_returN", "x", TAG + "s", "long/" * 40, "longer/" * 90]
    steps = sorted([0, 127, 128, 2**40, *(int(2 ** rng.uniform(0, 35)) for _ in range(600))])
    events = [
        scalars(
            step, 1e9 + index, {tag: rng.choice([0, rng.normal()]) for tag in rng.permutation(tags)[: 1 + index % 3]}
        )
        for index, step in enumerate(steps)
    ]
    path = write(tmp_path / "events.out.tfevents.1", [Event(wall_time=1e9, file_version="brain.Event:2"), *events])
    expected = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()
    for tag in tags:
        log = read_events([path], tag)
        assert list(zip(*log.curve, strict=True)) == [
            (e.step, e.wall_time - 1e9, e.value) for e in expected.Scalars(tag)
        ]
        assert (log.last_step, log.damaged) == (2**40, [])


def test_made_up_events_are_the_bytes_that_tensorboard_writes(tmp_path):
    events = points([1, 200, 70_000])
    assert encode(events) == write(tmp_path / "events", events).read_bytes()


def test_scalars_stored_as_tensors(tmp_path):
    writer = Writer(str(tmp_path))
    for step in range(3):
        writer.add_scalar(TAG, step + 0.5, step)
    writer.close()
    assert read_events(list(tmp_path.iterdir()), TAG).curve.values.tolist() == [0.5, 1.5, 2.5]


def test_more_points_than_tensorboard_keeps(tmp_path):
    (tmp_path / "events").write_bytes(encode(points(range(1, 12_001))))
    assert read_events([tmp_path / "events"], TAG).curve.values.tolist() == list(range(1, 12_001))


def test_a_file_cut_at_any_byte_gives_its_whole_records(tmp_path):
    data, path = encode(points([1, 2, 3])), tmp_path / "events"
    for size in range(len(data) + 1):
        path.write_bytes(data[:size])
        whole, rest = divmod(size, len(data) // 3)
        log = read_events([path], TAG)
        assert log.curve.values.tolist() == [1, 2, 3][:whole]
        assert log.damaged == (["events"] if rest else [])


def test_a_flipped_bit_never_gives_a_wrong_value(tmp_path):
    data, path = encode(points([1, 2, 3])), tmp_path / "events"
    size = len(data) // 3
    for position in [*range(size, size + 8), *range(size + 12, 2 * size)]:  # the middle record's length and content
        path.write_bytes(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])
        log = read_events([path], TAG)
        assert log.curve.values.tolist() in ([1], [1, 3])
        assert log.damaged


@pytest.mark.parametrize("tail", [bytes(4096), b"not an event file" * 50])
def test_rubbish_after_a_crash_is_dropped(tmp_path, tail):
    (tmp_path / "events").write_bytes(encode(points([1, 2])) + tail)
    log = read_events([tmp_path / "events"], TAG)
    assert (log.curve.values.tolist(), log.damaged) == ([1, 2], ["events"])


def test_a_resume_drops_what_followed_its_checkpoint_and_the_pause(tmp_path):
    def session(name, time, checkpoint, steps):
        opening = [Event(wall_time=time, file_version="brain.Event:2")]
        opening += [Event(wall_time=time, step=checkpoint + 1, session_log={"status": "START"})]
        return write(tmp_path / name, opening + points(steps, time + 1))

    # Named so that the alphabet gives the wrong order.
    files = [session("c", 100, 0, [10, 20, 21, 40]), session("b", 5000, 20, [25, 35]), session("a", 9000, 30, [31])]
    log = read_events(files, TAG)
    assert log.curve.steps.tolist() == [10, 20, 25, 31]
    assert log.curve.seconds.tolist() == [1, 2, 3, 4]
    assert log.last_step == 31
