"""Write test files in other programs' formats, following the format specifications."""

import json

import numpy as np

import simgnn
from simgnn.formats.tfrecord import encode_record


def _encode_field(field_number, payload):
    size, length = len(payload), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([field_number << 3 | 2]) + length + bytes([size]) + payload


def _encode_feature(values):
    return _encode_field(1, _encode_field(1, np.ascontiguousarray(values).tobytes()))


def encode_example(context, lists=None):
    """Encode the protobuf message manually, independently of the reader's schema."""

    def encode_entries(table):
        return b"".join(
            _encode_field(1, _encode_field(1, k.encode()) + _encode_field(2, v))
            for k, v in table.items()
        )

    message = _encode_field(
        1, encode_entries({name: _encode_feature(values) for name, values in context.items()})
    )
    if lists:
        sequences = {
            k: b"".join(_encode_field(1, _encode_feature(frame)) for frame in v)
            for k, v in lists.items()
        }
        message += _encode_field(2, encode_entries(sequences))
    return message


def encode_particle_record(position, types, **lists):
    context = {"particle_type": np.asarray(types, np.int64)}
    return encode_record(
        encode_example(context, {"position": position.astype(np.float32), **lists})
    )


def write_mesh_records(directory, arrays, dt=0.01):
    """Write `arrays` as a TFRecord: static with one frame, and variable-length if a list."""
    context, features = {}, {}
    for name, values in arrays.items():
        is_variable_length = isinstance(values, list)
        context[name] = np.concatenate(values) if is_variable_length else values
        if is_variable_length:
            context[f"length_{name}"] = np.array([len(frame) for frame in values], np.int32)
        features[name] = {
            "type": "dynamic_varlen"
            if is_variable_length
            else "dynamic"
            if len(values) > 1
            else "static",
            "shape": [*([] if is_variable_length else [len(values)]), -1, context[name].shape[-1]],
            "dtype": f"<dtype: '{context[name].dtype}'>",
        }
    (directory / "meta.json").write_text(json.dumps({"dt": dt, "features": features}))
    (directory / "valid.tfrecord").write_bytes(encode_record(encode_example(context)))


def format_lammps_dump(
    frames, names="id type x y z", box="pp pp pp\n0 1\n0 1\n0 1", step_interval=10
):
    """Return the text of a LAMMPS dump of `frames`, each [atoms, columns]."""
    return "".join(
        f"ITEM: TIMESTEP\n{index * step_interval}\nITEM: NUMBER OF ATOMS\n{len(rows)}\n"
        f"ITEM: BOX BOUNDS {box}\nITEM: ATOMS {names}\n" + format_rows(rows, " ")
        for index, rows in enumerate(frames)
    )


def write_table(path, position, times=None):
    """Write `position`, [frames, nodes, 2], as one CSV with a time and an identifier column."""
    times = range(len(position)) if times is None else times
    frames = zip(times, shuffle_rows(position), strict=True)
    rows = np.concatenate([np.insert(rows, 0, time, axis=1) for time, rows in frames])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("time,id,x,y\n" + format_rows(rows))


def write_index(path, entries):
    """Write a `.pvd` that lists `entries`, each a time and a file name."""
    elements = "".join(f'<DataSet timestep="{time}" file="{name}"/>' for time, name in entries)
    path.write_text(f'<VTKFile type="Collection"><Collection>{elements}</Collection></VTKFile>')


def load_trajectory(source, settings=None, **data_settings):
    """Return the only trajectory of `source`. Keyword arguments are `data.*` settings."""
    settings = (settings or {}) | {f"data.{key}": value for key, value in data_settings.items()}
    (entry,) = simgnn.open_dataset(source, settings).entries
    return entry.read()


def format_rows(rows, separator=","):
    return "".join(separator.join(f"{v:.17g}" for v in row) + "\n" for row in rows.tolist())


def shuffle_rows(series, seed=0):
    """Return (id, x, y) frames of particles that enter at x = 0, accelerate and exit at x = 1."""
    rng, ids = np.random.default_rng(seed), 10 + 3 * np.arange(series.shape[1])
    return [rng.permutation(np.column_stack([ids, frame])) for frame in series]


def make_inflow_frames(frame_count=40, seed=0):
    """Return (id, x, y) frames. Rows of five enter at x = 0, accelerate and exit at x = 1."""
    rng, rows, result = np.random.default_rng(seed), np.zeros((0, 4)), []
    for frame in range(-16, frame_count):
        rows[:, 3] += 0.002
        rows[:, 1] += rows[:, 3]
        ids, speed = 5 * (frame + 16) + np.arange(5), np.full(5, 0.05)
        inflow = np.column_stack([ids, rng.uniform(0, 0.03, 5), np.arange(5) * 0.06, speed])
        rows = np.concatenate([rows[rows[:, 1] < 1], inflow])
        result += [rows[:, :3].copy()] * (frame >= 0)
    return result
