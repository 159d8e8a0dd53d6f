"""Test CSV dialects and parameter tables."""

import numpy as np
import pytest
from synthetic import make_falling_block
from writers import format_rows

import simgnn
from simgnn import InputError

POSITION = make_falling_block(frames=5).position
ROWS = [[t / 4, k, *POSITION[t, k], k + t] for k in range(36) for t in range(5)]
PLAIN_CSV = "time,id,x,y,heat\n" + format_rows(np.array(ROWS))
HEADER, BODY = PLAIN_CSV.split("\n", 1)
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "semicolons and decimal commas": PLAIN_CSV.replace(",", ";").replace(".", ","),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "aligned, under a comment": "# " + PLAIN_CSV.replace(",", "   "),
    "Windows": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "title and footer": f"Positions x, y of run 3\n\n{PLAIN_CSV}\n,,,,\nEnd of report\n",
    "quoted": '"' + PLAIN_CSV.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "units": f"Time [s],ID,X (m),Y (m),heat\n{BODY}",
    "a row of units": f"{HEADER}\ns,-,m,m,K\n{BODY}",
    "ParaView": f'"Time","id","Points:0","Points:1","heat"\n{BODY}',
    "an index and an empty column": f",{HEADER},\n" + "".join(f"7,{r},\n" for r in BODY.split()),
    "concatenated": PLAIN_CSV.replace("\n0,1,", f"\n{HEADER}\n0,1,"),
}


@pytest.mark.parametrize("style", CSV_VARIANTS)
def test_csv_variants_parse_to_same_trajectory(tmp_path, style):
    (tmp_path / "Run.CSV").write_bytes(CSV_VARIANTS[style].encode())
    trajectory = simgnn.open_dataset(tmp_path)["train"][0]
    np.testing.assert_array_equal(trajectory.position, POSITION)
    assert (trajectory.dt, list(trajectory.fields), trajectory.fields["heat"][2, 3, 0]) == (
        0.25,
        ["heat"],
        5,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n3,\n", "line 3: 'y' is empty"),
        ("x,y\n1,2\n3,oops\n5,6\n", "line 3: 'y' is 'oops'"),
        ("x,y\n1,2\n3,4,5\n", "line 3: 3 values"),
        ("x,y\n1,2\n#DIV/0!,4\n5,6\n", "line 3: 'x' is '#DIV/0!'"),
        ("x,y\n1,2\n3,nan\n", "row 2 is NaN"),
        ("x\ty\n1,234\t2\n", "decimal comma or a thousands separator"),
        ("1,2\n3,4\n", "no header row"),
        ("id,x,y\n1,0,0\n1,1,1\n", "identifier 1 more than once"),
    ],
)
def test_invalid_csv_error_reports_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        simgnn.open_dataset(tmp_path / "a.csv")["train"][0]


@pytest.fixture
def sweep(tmp_path):
    for index, name in enumerate(["01", "2", "fast run"]):
        np.save(tmp_path / f"{name}.npy", POSITION + index)
    return tmp_path


@pytest.mark.parametrize("use_directory", [False, True])
def test_parameter_table_assigns_parameters_and_splits(sweep, use_directory):
    table = "Sweep 4\n\nCase;Split;speed [m/s];g_x;g_y;remark\n"
    table += 'fast run;Test;2,5;0;-9;"two\nlines"\n01;;1;0;-9;\n2.npy;train;2;1;-9;x'
    (sweep / "cases.csv").write_text(table)
    sources = [sweep] if use_directory else sorted(sweep.glob("*.npy"))
    data = simgnn.open_dataset(sources, cases=sweep / "cases.csv")
    actual = [
        (round(t.position.mean() - POSITION.mean()), t.parameters["speed"])
        for t in (*data["train"], *data["test"])
    ]
    assert actual == [(0, 1), (1, 2), (2, 2.5)]
    assert data["train"][1].parameters["g"].tolist() == [1, -9]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("01,1\n2,2", "no row for the source.*fast run"),
        ("01,1\n2,2\nfast ran,3", "line 4: Unknown source 'fast ran'"),
        ("01,1\n2,\nfast run,3", "line 3: 'speed' is empty"),
        ("01,1\n2,2\n2,3", "listed twice"),
    ],
)
def test_invalid_parameter_table_error_reports_cause(sweep, rows, message):
    (sweep / "cases.csv").write_text("source,speed\n" + rows)
    with pytest.raises(InputError, match=message):
        simgnn.open_dataset(sweep / "*.npy", cases=sweep / "cases.csv")


def test_headerless_columns_are_read_as_coordinates(tmp_path):
    for frame, position in enumerate(POSITION):
        np.savetxt(tmp_path / f"p{frame}.txt", position)
    np.testing.assert_array_equal(simgnn.open_dataset(tmp_path)["train"][0].position, POSITION)
