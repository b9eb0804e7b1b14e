"""Reads one scalar from TensorBoard event files.

TensorBoard's own reader checks each record in Python and needs minutes for a few million. Here all records of one
length are handled together, and protobuf decodes one event of each layout as a pattern for the rest.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from numpy.lib.stride_tricks import sliding_window_view
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray

from .run_scores import Curve

HEADER, FOOTER = 12, 4  # A record is: length (8 bytes), its checksum (4), the event, its checksum (4).
TIME, STEP = 1, 10  # where an event's time (a double) and step (7 bits a byte) begin
RECORD = np.dtype([("time", "f8"), ("step", "i8"), ("value", "f8"), ("wanted", "?"), ("restart", "?"), ("whole", "?")])
HYPERPARAMETERS = "hyperparameters/text_summary"  # where CleanRL's scripts write their flags


def checksums(rows: np.ndarray) -> np.ndarray:
    """The masked CRC-32C of each row of bytes."""
    crc = np.fromiter(map(google_crc32c.value, map(np.ndarray.tobytes, rows)), np.uint32)
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)


@dataclass
class EventLog:
    """What a run's event files say about one scalar."""

    curve: Curve
    last_step: int  # of any scalar
    duration: float  # seconds from the first event to the last, without the pauses between files
    hyperparameters: str
    damaged: list[str]  # names of files that are cut short or fail a checksum


@dataclass
class _File:
    records: np.ndarray  # of RECORD
    hyperparameters: str = ""
    damaged: bool = False

    def decode(self, rows: np.ndarray, index: np.ndarray, tag: str) -> np.ndarray | None:
        """Decodes the first of some events of one length. If others share its layout, decodes and marks those too."""
        encoded = rows[0].tobytes()
        try:
            event = Event.FromString(encoded)
        except DecodeError:
            return None
        if positions := _value_positions(event, encoded):
            return self._decode_alike(rows, index, (event.step.bit_length() + 6) // 7, positions, tag)
        values = {value.tag: value for value in event.summary.value}
        scalar = _scalar(values[tag]) if tag in values else None
        restart = event.session_log.status == SessionLog.START
        self.records[index[0]] = (event.wall_time, event.step, scalar or 0, scalar is not None, restart, True)
        if HYPERPARAMETERS in values:
            self.hyperparameters = b"".join(values[HYPERPARAMETERS].tensor.string_val).decode(errors="replace")
        return None

    def _decode_alike(
        self, rows: np.ndarray, index: np.ndarray, step_bytes: int, positions: dict[str, int], tag: str
    ) -> np.ndarray:
        """Two events are alike if they differ only in the time's bytes, the step's digits and the values' bytes."""
        fixed = np.full(rows.shape[1], 0xFF, np.uint8)
        fixed[TIME : TIME + 8], fixed[STEP : STEP + step_bytes] = 0, 0x80
        for position in positions.values():
            fixed[position : position + 4] = 0
        alike = ~((rows ^ rows[0]) & fixed).any(axis=1)
        rows, index = rows[alike], index[alike]
        self.records["whole"][index], self.records["time"][index] = True, _column(rows, TIME, "<f8")
        self.records["step"][index] = (rows[:, STEP : STEP + step_bytes] & 0x7F) @ 128 ** np.arange(step_bytes)
        if tag in positions:
            self.records["wanted"][index], self.records["value"][index] = True, _column(rows, positions[tag], "<f4")
        return alike


def read_events(paths: Sequence[Path], tag: str, max_bytes: int = -1, in_order: bool = False) -> EventLog:
    """Joins a run's files, by their times unless they are in order. A resume drops the rows from its step on."""
    files = {path.name: _read_file(path, tag, max_bytes) for path in (paths if in_order else sorted(paths))}
    parts = [file.records for file in files.values() if len(file.records)]
    kept = np.empty(0, RECORD)
    for records in parts if in_order else sorted(parts, key=lambda records: records["time"][0]):
        for part in filter(len, np.split(records, np.flatnonzero(records["restart"]))):
            if part["restart"][0]:
                kept = kept[kept["step"] < part["step"][0]]
            so_far = kept["time"][kept["step"] > 0].max(initial=0)  # A later file's opening event has step 0.
            part["time"] = (part["time"] - part["time"][0]).clip(min=0) + so_far
            kept = np.concatenate([kept, part])
    return EventLog(
        Curve.sorted(*(kept[column][kept["wanted"]] for column in ("step", "time", "value"))),
        last_step=int(kept["step"][~kept["restart"]].max(initial=0)),
        duration=float(kept["time"][-1]) if len(kept) else 0.0,
        hyperparameters=max((file.hyperparameters for file in files.values()), key=len, default=""),
        damaged=[name for name, file in files.items() if file.damaged],
    )


def _record_ends(data: bytes) -> Iterator[int]:
    read_length, end, size = struct.Struct("<Q").unpack_from, 0, len(data)
    while end + HEADER <= size and (end := end + read_length(data, end)[0] + HEADER + FOOTER) <= size:
        yield end


def _read_file(path: Path, tag: str, max_bytes: int) -> _File:
    with path.open("rb") as stream:
        data = stream.read(max_bytes)
    bounds = np.concatenate([[0], np.fromiter(_record_ends(data), np.int64)])
    starts, lengths = bounds[:-1] + HEADER, np.diff(bounds) - HEADER - FOOTER
    file = _File(np.zeros(len(starts), RECORD))
    for length in np.unique(lengths).tolist():
        index = np.flatnonzero(lengths == length)
        rows = sliding_window_view(np.frombuffer(data, np.uint8), length + FOOTER)[starts[index]]
        sound = checksums(rows[:, :length]) == _column(rows, length, "<u4")
        index, rows = index[sound], rows[sound]
        while len(index):
            alike = file.decode(rows[:, :length], index, tag)
            index, rows = (index[1:], rows[1:]) if alike is None else (index[~alike], rows[~alike])
    file.damaged = bool(bounds[-1] < len(data) or not file.records["whole"].all())
    file.records = file.records[file.records["whole"]]
    return file


def _column(rows: np.ndarray, start: int, dtype: str) -> np.ndarray:
    return rows[:, start : start + np.dtype(dtype).itemsize].copy().view(dtype)[:, 0]


def _scalar(value: Summary.Value) -> float | None:
    if value.HasField("tensor"):
        tensor = make_ndarray(value.tensor)
        return tensor.item() if tensor.size == 1 and tensor.dtype.kind in "iuf" else None
    return value.simple_value if value.HasField("simple_value") else None


def _value_positions(event: Event, encoded: bytes) -> dict[str, int]:
    """Where the 4 bytes of each value lie, if the event is a time, a step and nothing but plain scalars."""
    values = event.summary.value
    plain = [{"tag": value.tag, "simple_value": value.simple_value} for value in values]
    rebuilt = Event(wall_time=event.wall_time, step=event.step, summary={"value": plain})
    if not (event.wall_time and event.step > 0 and rebuilt.SerializeToString() == encoded):
        return {}
    return {value.tag: len(encoded) - Summary(value=values[i + 1 :]).ByteSize() - 4 for i, value in enumerate(values)}
