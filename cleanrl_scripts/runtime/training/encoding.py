"""The bytes of TensorBoard's events. TensorBoard's own writer sums each byte in Python, so it makes only a pattern."""

import time
from functools import cache
from io import BytesIO

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

HEAD, TAIL = 12, 4  # bytes around an event: its length with a checksum, and its own checksum
TIME, STEP = 1, 10  # where these begin in an event
MARKER = np.float32(-1.2345e33)  # stands for each value in the pattern


def encode(event: Event) -> bytes:
    record = BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()


def scalars_event(step: int, values: dict[str, float]) -> Event:
    summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
    return Event(wall_time=time.time(), step=step, summary=summary)


class Pattern:
    """The record of an event with these tags, and with a step of so many base-128 digits."""

    def __init__(self, tags: tuple[str, ...], digits: int) -> None:
        record = encode(scalars_event(128**digits - 1, dict.fromkeys(tags, float(MARKER))))
        event = bytearray(record[HEAD:-TAIL])
        values = [place for place in range(STEP + digits, len(event)) if event.startswith(MARKER.tobytes(), place)]
        places = [*range(TIME, TIME + 8), *range(STEP, STEP + digits), *(at + i for at in values for i in range(4))]
        self.record, self.places = np.frombuffer(record, np.uint8), HEAD + np.array(places)
        self.shifts, self.more = 7 * np.arange(digits), 128 * (np.arange(digits) < digits - 1)

        # The checksum is linear in the bits: it is that of zeros in those places, flipped by each bit that is set.
        for place in places:
            event[place] = 0
        self.blank = np.uint32(crc32c(event))
        flips = [[crc32c(event[:at] + bytes([1 << bit]) + event[at + 1 :]) for bit in range(8)] for at in places]
        bits = np.arange(256, dtype=np.uint32)[:, None] >> np.arange(8, dtype=np.uint32) & 1
        self.flips = np.bitwise_xor.reduce((np.array(flips, np.uint32)[:, None] ^ self.blank) * bits, 2).ravel()
        self.offsets = 256 * np.arange(len(places))

    def fill(self, steps: np.ndarray, values: np.ndarray) -> bytes:
        now = np.full((len(steps), 1), time.time(), "<f8")
        digits = (steps[:, None] >> self.shifts & 127 | self.more).astype(np.uint8)
        fields = np.concatenate([now.view(np.uint8), digits, values.view(np.uint8)], 1)
        checksums = np.bitwise_xor.reduce(self.flips.take(self.offsets + fields), 1, keepdims=True) ^ self.blank
        masked = (checksums >> 15 | checksums << 17) + 0xA282EAD8  # as the format prescribes
        records = self.record[None].repeat(len(steps), 0)
        records[:, self.places], records[:, -TAIL:] = fields, masked.astype("<u4").view(np.uint8)
        return records.tobytes()


pattern_for = cache(Pattern)


def encode_columns(steps: np.ndarray, columns: dict[str, np.ndarray]) -> bytes:
    """An event for each of the rising, positive `steps`, with its entry of each column."""
    digits = -(-int(steps[0]).bit_length() // 7)
    if steps[-1] >= 128**digits:
        halves = slice(len(steps) // 2), slice(len(steps) // 2, None)
        return b"".join(encode_columns(steps[half], {tag: columns[tag][half] for tag in columns}) for half in halves)
    with np.errstate(over="ignore"):
        values = np.array(list(columns.values())).T.astype("<f4", order="C")
    return pattern_for(tuple(columns), digits).fill(steps, values)
