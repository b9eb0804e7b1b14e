"""Our TensorBoard events against those of TensorBoard's own writer."""

from io import BytesIO

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl_scripts.runtime.loggers import tensorboard_logger


def test_many_events_at_once_are_the_bytes_that_tensorboard_writes(monkeypatch):
    monkeypatch.setattr(tensorboard_logger.time, "time", lambda: 1234.5)
    rng, steps = np.random.default_rng(0), np.array([1, 127, 128, 129, 16_383, 16_384, 2**21, 2**40])
    columns = {"charts/a": rng.normal(size=8) * [0, 1, 1e30, 1e-30, 1e300, 1, 1, 1], "b": rng.integers(999, size=8)}
    expected = BytesIO()
    for row, step in enumerate(steps.tolist()):
        values = [{"tag": tag, "simple_value": float(column[row])} for tag, column in columns.items()]
        RecordWriter(expected).write(Event(wall_time=1234.5, step=step, summary={"value": values}).SerializeToString())

    logger = tensorboard_logger.TensorBoardLogger()
    logger.file = BytesIO()
    logger.log_rows(tensorboard_logger.rows_of(steps, columns))
    assert logger.file.getvalue() == expected.getvalue()
