import pytest

from tests.diagnosis.logs import FOOTER, HEADER, host, ids, info, only, rank_list, row, warn

GIB = 1 << 30
LAYOUTS = {
    "2017": "1048576 262144 float sum 0.105 9.99 17.48 2e-07 0.104 10.08 17.64 2e-07",
    "old all-reduce": "1048576 262144 float sum 105.0 9.99 17.48 2e-07 104.0 10.08 17.64 5e-07",
    "old all-gather": "1048576 32768 float 105.0 9.99 17.48 0e+00 104.0 10.08 17.64 0e+00",
    "old broadcast": "1048576 262144 float 0 105.0 9.99 17.48 0e+00 104.0 10.08 17.64 0e+00",
    "old half": "1048576 524288 half sum 105.0 9.99 17.48 6e-02 104.0 10.08 17.64 6e-02",
    "uniform": "1048576 262144 float sum -1 105.0 9.99 17.48 0 104.0 10.08 17.64 0",
    "unchecked": "1048576 1048576 uint8 none -1 105.0 9.99 17.48 0 104 10.08 17.64 N/A",
    "exponent": "1048576 524288 bfloat16 avg -1 1.05e+02 9.99 17.48 0 1.0e+02 10.08 17.64 0",
    "timestamp": "1048576 262144 float sum -1 105.0 9.99 17.48 0 104.0 10.08 17.64 0  "
    "2026-01-02 03:04:05",
    "per iteration": "1048576 262144 float sum -1 105.0 9.99 17.48 0 99.10 120.30 119.00 2.10 "
    "104.0 10.08 17.64 0 98.10 121.30 118.00 2.20",
}


@pytest.mark.parametrize("prefix", ["", " 0: ", "[1,0]<stdout>:", "2026-01-02T03:04:05.6Z\t"])
@pytest.mark.parametrize("line", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_without_a_header(diagnose, line, prefix):
    result = diagnose(f"{prefix}  {line}\n")
    (found,) = result.tables[0].rows
    assert (found.size, result.peak_busbw, result.findings) == (1048576, 17.64, [])
    assert (found.out_of_place.time, found.out_of_place.busbw) == (pytest.approx(105), 17.48)


@pytest.mark.parametrize("name", ["old all-reduce", "old broadcast", "uniform", "per iteration"])
def test_a_row_cut_before_its_last_figure_is_not_a_row(diagnose, name):
    line = LAYOUTS[name]
    last = len(line) if "e-" in line or "e+" in line else line.rindex(" ") + 2
    for length in range(20, last):
        assert diagnose(line[:length]).peak_busbw is None, line[:length]


def test_a_row_that_nccl_interrupted_is_put_together(diagnose):
    log = (
        "     1048576        262144     float     sum      -1"
        + info("Channel 00/0 : 0[0] -> 8[0] [send] via NET/Libfabric/0/GDRDMA")
        + info("Connected all rings")
        + "    105.0    9.99   17.48      0"
        + info("Connected all trees")
        + "    104.0   10.08   17.64      0\n"
    )
    assert diagnose(log).peak_busbw == 17.64


def test_figures_of_another_size_do_not_complete_a_row(diagnose):
    assert (
        diagnose("  8  2  float  sum  -1\n  105.0 9.99 17.48 0 104.0 10.08 17.64 0\n").tables == []
    )


def test_several_tables_with_their_ranks(diagnose):
    first = "# Collective test starting: all_reduce_perf\n# nThread 1 nGpus 1\n"
    first += rank_list(2, split=True) + HEADER + row(GIB, 40) + row(2 * GIB, 45) + FOOTER
    result = diagnose(first + HEADER + row(GIB, 400))
    assert [(len(t.rows), t.peak_busbw, t.complete) for t in result.tables] == [
        (2, 45, True),
        (1, 400, False),
    ]
    assert result.tables[0].ranks[9] == (9, 1, "gpu-1", 1)
    assert [r["table"] for r in result.to_json()["results"]] == [0, 0, 1]


@pytest.mark.parametrize(
    "log",
    [
        row(GIB, 400, wrong=3),
        row(GIB, 400, wrong="1.2e+06") + FOOTER,
        row(GIB, 400, wrong="1e+00"),
        row(GIB, 400, wrong="3e-04") + "# Out of bounds values : 2 FAILED\n",
    ],
)
def test_wrong_values(diagnose, log):
    assert only(diagnose(log), "wrong-results").evidence[0].startswith("train.log:")


def test_the_closing_line_settles_the_old_error_column(diagnose):
    assert ids(diagnose(row(GIB, 400, wrong="5e-02") + FOOTER)) == []


def test_the_average_is_never_judged(diagnose):
    log = row(GIB, 400) + "# Out of bounds values : 0 OK\n# Avg bus bandwidth : 900 FAILED\n"
    result = diagnose(log, type="p5.48xlarge")
    assert (result.peak_busbw, result.exit_code, ids(result)) == (400, 0, ["below-minimum"])


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (rank_list(2) + row(GIB, 440), []),
        (rank_list(4) + row(GIB, 300), [("low-bandwidth", "warning")]),
        (rank_list(4) + row(GIB, 200), [("low-bandwidth", "error")]),
        (row(GIB, 200), [("low-bandwidth", "error")]),
        (rank_list(2, split=True) + row(GIB, 45, factor=1), []),
        (rank_list(2, split=True) + row(GIB, 30, factor=1), [("low-bandwidth", "error")]),
        (rank_list(4) + row(GIB, 53.9, factor=0.97).replace("sum", "none"), []),
        (rank_list(2) + row(GIB // 8, 200), [("bandwidth-not-judged", "info")]),
        (rank_list(1) + row(GIB, 200), [("bandwidth-not-judged", "info")]),
        (rank_list(2, gpus=1) + row(GIB, 45), [("bandwidth-not-judged", "info")]),
        (host(nics=31), [("nic-count", "error")]),
        (host(gdr=False), [("gdr-disabled", "error")]),
    ],
    ids=range(12),
)
def test_judging_against_a_type(diagnose, log, expected):
    assert [(f.id, f.severity) for f in diagnose(log, type="p5.48xlarge").findings] == expected


PARTS = (
    "     1048576  262144  float  sum  -1",
    "  105.0  9.99  17.48  0",
    "  104.0  10.08  17.64  0",
)


@pytest.mark.parametrize("label", ["[1,0]<stdout>:", "[0] ", " 0: "])
def test_a_launcher_labels_each_of_a_rows_three_writes(diagnose, label):
    assert diagnose("".join(label + part for part in PARTS) + "\n").peak_busbw == 17.64


@pytest.mark.parametrize("zero", ["0", "0e+00"])
def test_a_host_name_of_digits_that_ran_into_a_row_is_not_a_wrong_count(diagnose, zero):
    line = "41c7d09e:7:9 [0] NCCL INFO Connected all rings\n"
    result = diagnose("".join(part.replace("  0", f"  {zero}") + line for part in PARTS))
    assert (result.peak_busbw, ids(result)) == (17.64, [])


@pytest.mark.parametrize(
    "line",
    [
        f"| {LAYOUTS['uniform'].replace(' ', ' | ')} |",
        LAYOUTS["uniform"].replace("-1", "\N{MINUS SIGN}1"),
        f"| 2026-01-02T03:04:05Z {LAYOUTS['uniform']} | {LAYOUTS['uniform']}",
    ],
    ids=["markdown", "typeset", "pasted twice"],
)
def test_a_row_as_a_web_page_gives_it(diagnose, line):
    assert [found["busbw"] for found in diagnose(line + "\n").to_json()["results"]] == [17.64]


def test_rows_on_one_long_line_are_each_read_once(diagnose):
    log = "".join(row(GIB + n, 400) + info("Connected all trees") * (n % 7) for n in range(200))
    assert len(diagnose(log.replace("\n", " ")).to_json()["results"]) == 200


def test_a_peer_that_leaves_a_finished_test_is_no_error(diagnose):
    log = row(GIB, 400) + warn("socketProgress: Connection closed by remote peer gpu-1<4100>")
    assert ids(diagnose(log), "error") == ["peer-exited"]
    assert ids(diagnose(log + FOOTER), "error") == []


def test_a_split_test_on_half_of_the_nics_is_judged_against_half_the_ceiling(diagnose):
    table = rank_list(2, split=True) + HEADER + row(1 << 30, 23, factor=1) + FOOTER
    assert ids(diagnose(host(0) + table, type="p5.48xlarge")) == ["low-bandwidth"]
    paired = host(0)
    for gpu in (1, 3, 5, 7):
        paired = paired.replace(f"Libfabric/{gpu}/", f"Libfabric/{gpu - 1}/")
    assert ids(diagnose(paired + table, type="p5.48xlarge")) == ["nics-shared"]
