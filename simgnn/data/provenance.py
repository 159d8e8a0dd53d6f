"""Recognition of a trajectory by its values, whatever its file, row order, precision or length."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from simgnn.data.lazy_array import iterate_chunks, split_frame_range
from simgnn.data.trajectory import Trajectory
from simgnn.schema import FrozenModel

_POSITION = ""  # the key of the positions among the field names
_EVEN_PROBE_COUNT = 9
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Fingerprint:
    """Checksums of all arrays of a list of trajectories. A run resumes only on equal ones."""

    def __init__(self, trajectories: Iterable[Trajectory] = ()) -> None:
        self.count, self.checksums = 0, [0, 0]  # runs of format 3 and earlier store only the first
        for trajectory in trajectories:
            self.add_trajectory(trajectory)

    def add_trajectory(self, trajectory: Trajectory) -> None:
        self.count += 1
        named_arrays = sorted(trajectory.fields.items()) + sorted(trajectory.parameters.items())
        base_arrays = [trajectory.position, trajectory.node_type, *(v for _, v in named_arrays)]
        extra_arrays = [
            *(getattr(trajectory, name) for name in ("cells", "alive", "mass", "rest_position")),
            *(values for _, values in sorted(trajectory.totals.items())),
            *(
                v
                for _, pairs in sorted(trajectory.pairs.items())
                for v in (pairs.index, pairs.values)
            ),
        ]
        for index, arrays in enumerate((base_arrays, extra_arrays)):
            for array in arrays:
                for chunk in (
                    () if array is None else iterate_chunks(array if array.ndim else array[None])
                ):
                    data = np.ascontiguousarray(chunk).data
                    self.checksums[index] = zlib.crc32(data, self.checksums[index])

    def __str__(self) -> str:
        return f"{self.count}-{self.checksums[0]:08x}-{self.checksums[1]:08x}"


class Signature(FrozenModel):
    """Digests of the probe frames of each series that changes in time."""

    frame_count: int
    digests: dict[str, str]  # by series: the hexadecimal of one 64-bit digest for each probe frame

    @classmethod
    def from_trajectory(cls, trajectory: Trajectory) -> Signature:
        frames = list_probe_frames(trajectory.frames)
        digests = {
            name: np.concatenate([_digest_frames(trajectory, name, k, k + 1) for k in frames])
            for name in sorted([_POSITION, *trajectory.fields])
        }
        changing = {name: values for name, values in digests.items() if np.ptp(values)} or digests
        return cls(
            frame_count=trajectory.frames,
            digests={name: v.astype(">u8").tobytes().hex() for name, v in changing.items()},
        )

    def get_key(self) -> tuple:
        return self.frame_count, *self.digests.items()

    def decode_digests(self, name: str) -> np.ndarray:  # [probe frames] uint64
        return np.frombuffer(bytes.fromhex(self.digests[name]), ">u8").astype(np.uint64)


def list_probe_frames(frame_count: int) -> list[int]:
    """Return evenly spaced frames, to recognize a window, and powers of 2, for a prefix."""
    even_frames = np.linspace(0, frame_count - 1, _EVEN_PROBE_COUNT).astype(int).tolist()
    return sorted({*even_frames, *(2**k for k in range((frame_count - 1).bit_length()))})


class SignatureIndex:
    """A lookup of the signature that a trajectory shares frames with."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self.signatures, self.index_by_key = signatures, dict[tuple, int]()
        self.probes: dict[str, dict[int, list[tuple[int, int]]]] = defaultdict(dict)
        for index, signature in enumerate(signatures):
            if self.index_by_key.setdefault(signature.get_key(), index) != index:
                continue
            frames = np.array(list_probe_frames(signature.frame_count))
            for name in signature.digests:
                for digest, frame in _list_first_occurrences(signature.decode_digests(name)):
                    self.probes[name].setdefault(digest, []).append((index, int(frames[frame])))

    def find_matches(self, trajectory: Trajectory) -> Iterator[tuple[int, int]]:
        """Yield each matching signature's index, and its frame that is frame 0 of `trajectory`.

        Runs of a sweep may share their first frames, so all probes in the overlap must agree.
        """
        key = Signature.from_trajectory(trajectory).get_key()
        if key in self.index_by_key:
            yield self.index_by_key[key], 0
            return
        values_per_frame = max(
            v[0].size for v in (trajectory.position, *trajectory.fields.values())
        )
        chunks = split_frame_range(trajectory.frames, values_per_frame)
        digests = {
            name: np.concatenate([_digest_frames(trajectory, name, *chunk) for chunk in chunks])
            for name in self.probes.keys() & {_POSITION, *trajectory.fields}
        }
        candidates = {
            (index, probe_frame - frame)
            for name, values in digests.items()
            for digest, frame in _list_first_occurrences(values)
            for index, probe_frame in self.probes[name].get(digest, ())
        }
        for index, offset in sorted(candidates):
            signature = self.signatures[index]
            frames = np.array(list_probe_frames(signature.frame_count)) - offset
            overlaps = (frames >= 0) & (frames < trajectory.frames)
            names = sorted(digests.keys() & signature.digests.keys())
            expected = np.array([signature.decode_digests(name)[overlaps] for name in names])
            actual = np.array([digests[name][frames[overlaps]] for name in names])
            # One shared state is no evidence: runs may start from it, or come to rest in it.
            if np.array_equal(actual, expected) and np.ptp(expected, axis=1).any():
                yield index, offset


def _list_first_occurrences(digests: np.ndarray) -> list[tuple[int, int]]:
    values, indices = np.unique(digests, return_index=True)
    return list(zip(values.tolist(), indices.tolist(), strict=True))


def _digest_frames(trajectory: Trajectory, name: str, start: int, stop: int) -> np.ndarray:
    """Return a uint64 for each frame: the sum over nodes of a hash of position and field `name`."""
    hashes = np.zeros((stop - start, trajectory.nodes), np.uint64)
    for series in [trajectory.position] + ([trajectory.fields[name]] if name else []):
        with np.errstate(over="ignore"):
            values = (series[start:stop] if len(series) > 1 else series[:1]).astype(np.float32)
        for bits in np.moveaxis((values + np.float32(0)).view(np.uint32), 2, 0):  # -0 becomes 0
            hashes += bits
            hashes *= _MULTIPLIER
            hashes ^= hashes >> np.uint64(32)
    if trajectory.alive is not None:  # a longer run has more particles that are not yet inserted
        hashes *= trajectory.alive[start:stop]
    return hashes.sum(1)
