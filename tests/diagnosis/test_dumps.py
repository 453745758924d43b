import gzip
import json
import pickle
import random

import pytest

from efalaunch.diagnosis.hang import dump_file
from efalaunch.diagnosis.reader import diagnose_logs
from efalaunch.errors import UsageError
from tests.diagnosis.logs import host, ids, only

FRAMES = [
    {"name": "all_reduce", "filename": "/v/site-packages/torch/distributed/c10d.py", "line": 9},
    {"name": "step", "filename": "/v/site-packages/lightning/loop.py", "line": 5},
    {"name": "train", "filename": "/job/train.py", "line": 17},
]


def call(group, seq, done=True, op="all_reduce", size=8, **more):
    return {
        "process_group": (group, "desc"),
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "is_p2p": False,
        "profiling_name": f"nccl:{op}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "frames": FRAMES,
    } | more


def dump(rank, groups, calls):
    """Local ids follow the order of the rank's own groups, as in PyTorch."""
    own = [name for name, ranks in groups.items() if rank in ranks]
    return {
        "version": "2.10",
        "pg_config": {n: {"name": n, "ranks": str(list(groups[n]))} for n in own},
        "entries": [one | {"pg_id": own.index(one["process_group"][0])} for one in calls],
    }


def upto(seq, group="0", waiting=True):
    return [call(group, n, n < seq or not waiting) for n in range(1, seq + 1)]


def job(calls, groups=None):
    groups = groups or {"0": range(max(calls) + 1)}
    return {rank: dump(rank, groups, own) for rank, own in calls.items()}


def late(culprit=2, ranks=4):
    return job({r: upto(2, waiting=False) if r == culprit else upto(3) for r in range(ranks)})


@pytest.fixture
def read(tmp_path):
    def run(dumps, encode=lambda d: pickle.dumps(d, 2), name="rank_{}", **logs):
        for rank, one in dumps.items():
            data = one if isinstance(one, bytes) else encode(one)
            (tmp_path / name.format(rank)).write_bytes(data)
        for file, text in logs.items():
            (tmp_path / file).write_text(text)
        return diagnose_logs([tmp_path])

    return run


def named(result):
    return [culprit.rank for culprit in result.culprits]


def test_the_culprit_is_joined_to_its_host_instance_and_frame(read):
    result = read(late(11, 16), log=host(0) + host(1).replace("gpu-1", "i-0123456789abcdef0"))
    (culprit,) = result.to_json()["culprits"]
    assert culprit == {
        "rank": 11,
        "host": "i-0123456789abcdef0",
        "reason": "rank 11 on i-0123456789abcdef0 never entered all_reduce 3 of group 0; "
        "15 ranks wait for it",
        "instance_id": "i-0123456789abcdef0",
        "points_to": "program",
    }
    assert culprit["reason"] in result.findings[0].summary
    assert "/job/train.py:17 in train" in result.findings[0].summary


def as_version_1(one):
    entries = [
        {key: e[key] for key in ("pg_id", "profiling_name", "input_sizes", "state", "retired")}
        | {"seq_id": e["collective_seq_id"]}
        for e in one["entries"]
    ]
    return pickle.dumps({"version": "1.4", "entries": entries}, 2)


FORMS = {
    "protocol 4": (pickle.dumps, "comm_lib_trace_rank_{}"),
    "version 1.4": (as_version_1, "nccl_trace_rank_{}"),
    "gzip": (lambda d: gzip.compress(pickle.dumps(d, 5)), "job7_rank{}_try2.pkl.gz"),
    "JSON": (lambda d: json.dumps(d).encode(), "{}.json"),
    "JSON from Windows": (
        lambda d: json.dumps(d, indent=1).replace("\n", "\r\n").encode("utf-16"),
        "_dump_{}",
    ),
}


@pytest.mark.parametrize(("encode", "name"), FORMS.values(), ids=FORMS)
def test_every_form_reads_the_same(read, encode, name):
    assert named(read(late(), encode, name)) == [2]


@pytest.mark.parametrize("seed", range(12))
def test_the_wait_is_followed_across_groups(read, seed):
    """One rank stops at a random call; every other goes on until a call of its own blocks."""
    draw = random.Random(seed)
    groups = {"0": range(16)} | {f"t{n}": range(4 * n, 4 * n + 4) for n in range(4)}
    groups |= {f"d{n}": range(n, 16, 4) for n in range(4)}
    program = [draw.choice("ttd0") for _ in range(12)] + ["0"]
    culprit, stop = draw.randrange(16), draw.randrange(12)
    calls, stopped = {rank: [] for rank in range(16)}, set()
    for index, kind in enumerate(program):
        stopped |= {culprit} if index == stop else set()
        for name, ranks in groups.items():
            if name[0] == kind:
                done = not stopped & set(ranks)
                for rank in set(ranks) - stopped:
                    calls[rank].append(call(name, program[: index + 1].count(kind), done))
                stopped |= set() if done else set(ranks)
    dumps = job(calls, groups)
    if seed % 2:
        del dumps[culprit]
    assert named(read(dumps)) == [culprit]


def test_a_rank_that_waits_for_a_transfer_passes_the_blame_on(read):
    receive = call("0", 2, False, "recv 2<-3", is_p2p=True, p2p_seq_id=1)
    idle = upto(2, waiting=False)
    assert named(read(job({0: upto(3), 1: upto(3), 2: [*idle, receive], 3: idle}))) == [3]


def test_groups_called_in_another_order(read):
    calls = {r: [call("5" if r == 3 else "0", 1, False)] for r in range(4)}
    result = read(job(calls, {"0": range(4), "5": range(4)}))
    assert (named(result), ids(result)) == ([3], ["collective-mismatch"])


def test_an_even_split_names_nobody(read):
    result = read(job({r: [call("0", 1, False, size=8 + r % 2)] for r in range(4)}))
    assert named(result) == []
    assert "ranks 1 and 3 called all_reduce of 9 Float" in result.findings[0].summary


def test_sizes_may_differ_in_an_all_to_all(read):
    result = read(job({r: [call("0", 1, op="all_to_all", size=r)] for r in range(4)}))
    assert (result.exit_code, result.findings) == (0, [])


def test_a_level_group_is_not_blamed_for_those_that_wait_behind_it(read):
    calls = {r: [call("1" if r < 2 else "0", 1, False)] for r in range(6)}
    result = read(job(calls, {"0": range(6), "1": range(2)}))
    assert (named(result), result.exit_code) == ([], 1)
    assert "(ranks 0 and 1) entered all_reduce 1 of group 1" in result.findings[0].summary
    assert "dmesg" in result.findings[0].remedy


def test_a_call_that_never_started_on_one_gpu(read):
    states = {r: "scheduled" if r == 1 else "started" for r in range(4)}
    assert named(read(job({r: [call("0", 1, False, state=s)] for r, s in states.items()}))) == [1]


def test_a_call_that_timed_out_is_retired_but_not_finished(read):
    dumps = late()
    for one in dumps.values():
        one["entries"][-1]["retired"] = True
    assert named(read(dumps)) == [2]


def test_gloo_retires_a_call_that_failed(read, tmp_path):
    def gloo(seq, retired):
        return call("0", seq, False, profiling_name="gloo:all_reduce", retired=retired)

    calls = {r: [gloo(1, True), gloo(2, r != 3)] for r in range(4)} | {1: [gloo(1, True)]}
    assert read(job(calls)).culprits[0].reason.endswith("3 ranks wait for it")
    (tmp_path / "rank_1").unlink()
    assert named(read({})) == [1]


def test_ranks_in_a_broadcast_are_not_blamed_for_one_that_is_gone(read):
    calls = {r: [call("0", 1, r == 2, "broadcast")] for r in (0, 2, 3)}
    calls[2].append(call("0", 2, False))
    assert named(read(job(calls))) == [1]


def test_a_few_dumps_of_many_name_nobody(read):
    result = read({rank: one for rank, one in late(9, 16).items() if rank < 3})
    assert named(result) == []
    assert "none was read from ranks 3-15" in result.findings[0].summary


def test_a_rank_whose_dump_was_cut_short_is_not_silent(read):
    dumps = job({r: upto(3) for r in range(4)})
    result = read(dumps | {2: pickle.dumps(dumps[2], 2)[:-30]})
    assert named(result) == []
    assert "rank_2 is damaged or cut short" in only(result, "dump-unreadable").summary


def test_dumps_of_a_moving_job_or_without_entries_prove_nothing(read):
    for dumps in (job({r: upto(3 + 2 * r) for r in range(4)}), job({r: [] for r in range(4)})):
        result = read(dumps)
        assert (ids(result)[0], ids(result, "error")) == ("dumps-inconclusive", [])


START = b"\x80\x02}X\x07\0\0\0entries"
REFUSED = {
    "an import": (START + b"cbuiltins\nprint\n(X\x03\0\0\0rantRs.", "holds code"),
    "deep lists": (START + b"]" * 50_000 + b"a" * 49_999 + b"s.", "nested"),
    "a deep key": (START + b"]s)" + b"\x85" * 500_000 + b"Ns.", "nested"),
    "a tuple for a key": (START + b"]sK\x01\x85Ns.", "damaged"),
    "a list that holds itself": (START + b"]q\x01h\x01as.", "nested"),
    "a huge memo index": (START + b"]r\xff\xff\xff\x7fs.", "holds code|damaged"),
    "a huge string": (START + b"X\xff\xff\xff\x7fs.", "damaged"),
    "deep JSON": (b'{"pg_config":' + b"[" * 50_000, "nested"),
    "another layout": (b'{"pg_config": {"0": 1}}', "not laid out"),
    "another pickle": (pickle.dumps([1]), "not a flight-recorder dump"),
    "one list of ranks for every group": (
        pickle.dumps({"pg_config": dict(enumerate([{"ranks": "7 " * 5000}] * 999))}),
        "MiB of ranks",
    ),
    "too large": (START + bytes(1 << 20), "over the limit"),
}


@pytest.mark.parametrize(("data", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_is_not_a_plain_dump_is_refused(tmp_path, monkeypatch, capsys, data, reason):
    monkeypatch.setattr(dump_file, "MAX_BYTES", 1 << 20)
    (tmp_path / "rank_0").write_bytes(data)
    with pytest.raises(UsageError, match=reason):
        diagnose_logs([tmp_path / "rank_0"])
    assert not capsys.readouterr().out


def test_no_damage_to_a_dump_gives_a_traceback(read):
    dumps, draw = late(), random.Random(1)
    for encode in (lambda d: pickle.dumps(d, 2), lambda d: json.dumps(d).encode()) * 40:
        data = bytearray(encode(dumps[1]))
        for _ in range(draw.randint(1, 3)):
            data[draw.randrange(len(data))] = draw.choice(data)
        json.dumps(read(dumps | {1: bytes(data)}).to_json())


def test_real_dumps(shared):
    folder = shared / "cases" / "dumps"
    for case in json.loads((folder / "expected.json").read_text()):
        result, expect = diagnose_logs([folder / case["file"]]), case["expect"]
        assert set(named(result)) - set(expect.get("may_blame", [])) == set(expect["culprits"])
        assert result.exit_code == ("any_error" in expect), case["file"]
