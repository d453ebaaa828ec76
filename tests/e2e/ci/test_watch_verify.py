"""Trials on a real engine. The proposals hold the small image's packages, to download nothing."""

import shutil
from dataclasses import replace

import pytest

from cudamatrix.ci.matrix_entries import MatrixEntries
from cudamatrix.ci.proposals import NewRelease, Proposal, to_markdown, to_text
from cudamatrix.ci.trials import Measurement, Trials, adopt, compare_locks, compare_measurements
from cudamatrix.image.plan import Plan
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.rules.versions import DottedVersion
from support import ROOT


def outcome_of(matrix, variant, **more):
    rows = MatrixEntries(matrix)
    row = rows.entries[0] | {"variant": variant} | more
    release = NewRelease("cuda", DottedVersion.parse("11.7"))
    return Proposal(release, matrix.rows[0], row, rows.rows_of(row))


@pytest.mark.slow
@pytest.mark.long
def test_trials_measure_report_and_leave_nothing_behind(engine, small, tmp_path):
    shutil.copytree(small.folder, tmp_path, dirs_exist_ok=True)
    matrix = load_matrix(tmp_path / "matrix.yaml")
    good = outcome_of(matrix, "trial-good", arch="86")
    broken = outcome_of(matrix, "trial-broken", run=["echo no compiler; false"])
    failing = outcome_of(matrix, "trial-failing", imports=["absent_module"])
    trials = Trials(matrix, engine)
    for outcome in (good, broken, failing):
        trials.run(outcome)

    assert (good.status, good.measure_error, good.changes["libraries"]) == ("passed", "", [])
    # What NVIDIA documents for CUDA 11.7, read here from its NVRTC and its cuBLAS.
    # sm_89 runs the code for sm_86.
    assert good.changes["targets"]["after"] == [
        35,
        37,
        50,
        52,
        53,
        60,
        61,
        62,
        70,
        72,
        75,
        80,
        86,
        87,
    ]
    assert good.changes["gpus"] == {
        "gained": [],
        "lost": [],
        "after": [35, 37, 50, 52, 60, 61, 70, 75, 80, 86, 89],
    }
    assert good.changes["ptx"]["after"] == "7.7"

    assert (broken.status, broken.step) == ("failed", "build")
    assert "no compiler" in broken.error
    assert (broken.changes["gpus"], broken.changes["size"]) == (good.changes["gpus"], None)
    assert (failing.status, failing.step) == ("failed", "verify")
    assert "absent_module" in failing.error

    assert engine.inspect(small.tag)
    for (plan,) in (good.plans, failing.plans):
        assert (engine.inspect(plan.row.tag), engine.inspect(plan.last.tag)) == (None, None)
    adopt(matrix, [good, broken, failing])
    ids = [small.id, "cu117-sm86-trial-good"]
    assert [image.id for image in load_matrix(matrix.path).rows] == ids
    assert sorted(folder.name for folder in tmp_path.glob("images/*/")) == ids


@pytest.fixture
def step():
    matrix = load_matrix(ROOT / "matrix.yaml")
    return [
        Plan.of(matrix, i, LockStore(matrix).current(i))
        for i in matrix.select(["cu126-sm70", "cu130-sm90"])
    ]


def test_losses_come_first_and_what_the_tables_lack_is_unknown(step):
    old, new = step
    new = replace(
        new, row=replace(new.row, stack=replace(new.row.stack, cuda=DottedVersion.parse("20.0")))
    )
    before = Measurement((70, 90), DottedVersion.parse("8.5"), (70, 90), 5 * 10**9)
    after = Measurement((90, 250), DottedVersion.parse("20.0"), (90,), 4 * 10**9)
    changes = compare_locks(old, new) | compare_measurements(before, after)
    outcome = Proposal(
        NewRelease("cuda", DottedVersion.parse("20.0")), old.row, status="passed", changes=changes
    )
    assert "- **GPUs lost**: `sm_70 (Volta)`" in to_markdown([outcome])
    assert "`not measured`" in to_markdown([replace(outcome, changes=compare_locks(old, new))])
    lines = [" ".join(line.split()) for line in to_text([outcome]).splitlines()]
    assert lines[2:10] == [
        "GPUs lost sm_70 (Volta)",
        "GPUs gained none",
        "Compiler targets lost sm_70 (Volta)",
        "Compiler targets gained sm_250",
        "Driver floor 525.60.13 -> unknown",
        "PTX version 8.5 -> 20.0",
        "Driver that compiles its PTX 555.42.02 -> unknown",
        "Size 5.0 GB -> 4.0 GB (-1.0 GB)",
    ]


def test_a_library_that_lost_its_suffix_is_the_same_library(step):
    libraries = {entry["name"]: entry for entry in compare_locks(*step)["libraries"]}
    assert (libraries["nvidia-cublas"]["before"][:3], libraries["nvidia-cublas"]["after"][:3]) == (
        "12.",
        "13.",
    )
    assert (libraries["torch"]["before"], libraries["torch"]["after"]) == ("2.7.1", "2.11.0")
