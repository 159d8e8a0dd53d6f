import numpy as np
import pytest
from fuzz import PARSERS, run_trial

import simgnn


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_file_imports_or_raises_input_error(parser):
    assert 0 < sum(run_trial(parser, seed) for seed in range(25)) < 25


def test_huge_coordinate_in_remeshed_record_is_rejected():
    assert not run_trial("records", 1799092284505266044)


def test_damaged_vtk_block_header_is_rejected_quickly():
    assert not run_trial("vtk_files", 1799590805763911836)


def test_damaged_attribute_type_does_not_crash_hdf5(tmp_path):
    simgnn.save(np.zeros((1, 1, 2)), tmp_path / "a.h5")
    data = bytearray((tmp_path / "a.h5").read_bytes())
    data[data.index(b"format\0") + 9] = 255  # the class bits of a variable-length string
    (tmp_path / "a.h5").write_bytes(data)
    with pytest.raises(simgnn.InputError, match="metadata is damaged"):
        simgnn.open_dataset(tmp_path / "a.h5")


def test_npy_header_with_mixed_key_types_is_rejected():
    assert not run_trial("pickles", 1799098336336642543)
