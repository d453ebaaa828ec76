import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

from cudamatrix.findings import Finding
from cudamatrix.formats import parse_stored
from cudamatrix.matrix.load import load_matrix
from cudamatrix.publish.catalogue import grid
from cudamatrix.publish.catalogue.grid import Evidence, make_grid
from cudamatrix.publish.catalogue.pages import to_html, to_markdown
from support import ROOT, cli, write_matrix
from support.browser import chromium
from support.projects import PLAIN, TORCH, locked_project

DIGEST = "sha256:" + "d" * 64
MARKUP = "</td><script>window.ran = 1</script> | `x` [y](z)"


def report(
    name="cu117-sm86",
    inputs="now",
    *,
    sm=None,
    static="passed",
    gpu=None,
    day=1,
    build="a",
    detail="",
):
    checks = [
        {"name": "audit-gpu-code", "level": "static", "status": static, "detail": detail},
        {"name": "kernel-launch", "level": "gpu", "status": gpu or ("passed" if sm else "not-run")},
    ]
    return {
        **{
            "id": name,
            "image_id": f"sha256:{build * 64}",
            "inputs": inputs,
            "size": 4_700_000_000,
            "arch": [],
        },
        **{
            "driver": None,
            "date": f"2026-01-0{day}T00:00:00+00:00",
            "gpu_mode": None,
            "findings": [],
        },
        "status": "failed" if "failed" in (static, gpu) else "passed",
        "gpu": sm and {"name": "A GPU", "sm": sm, "driver": "535.54.03"},
        "checks": checks,
    }


def pushed(name="cu117-sm86", build="a"):
    return {
        "id": name,
        "image_id": f"sha256:{build * 64}",
        "repository": "r.example/c",
        "digest": DIGEST,
        "tags": [],
    }


def grid_of(folder, reports, pushes=(), arch="86", allow=""):
    matrix = load_matrix(
        write_matrix(folder, f"{{cuda: 11.7, torch: 2.0.1, arch: {arch}, allow: {{{allow}}}}}")
    )
    stored = json.dumps({"reports": reports, "pushed": pushes})
    evidence = parse_stored(stored, "evidence.json", "catalogue", Evidence, "")
    plan = SimpleNamespace(inputs="now")
    with mock.patch.multiple(grid, current_plan=lambda *_: plan, read_gpus=lambda _: None):
        return make_grid(matrix, evidence)


def entry_of(*arguments, **options):
    return grid_of(*arguments, **options).entries[0]


@pytest.mark.parametrize(
    ("reports", "state"),
    [
        ([], "not-tested"),
        ([report()], "proved"),
        ([report(sm=86)], "ran"),
        ([report(sm=86, inputs="earlier")], "not-tested"),
        ([report(sm=86), report(day=2)], "ran"),
        ([report(sm=86), report(day=2, static="failed")], "fails"),
        ([report(sm=86), report(day=2, build="b")], "proved"),
        ([report(sm=89)], "proved"),
        ([report(sm=86, gpu="not-run")], "proved"),
        ([report(static="failed")], "fails"),
        ([report(static="not-run")], "not-tested"),
        ([report(sm=86, gpu="failed"), report(day=2)], "fails"),
        ([report(sm=86, day=2), report(sm=86, gpu="failed")], "ran"),
        ([report(gpu="failed")], "proved"),  # --require-gpu on a machine without one
    ],
)
def test_a_cell_says_no_more_than_the_reports(tmp_path, reports, state):
    assert entry_of(tmp_path, reports).cells[86].state == state


def test_each_gpu_has_its_own_verdict(tmp_path):
    name = "cu117-sm61-sm70-sm86"
    cells = entry_of(
        tmp_path, [report(name, sm=61), report(name, sm=70, gpu="failed")], arch="61+70+86"
    ).cells
    assert [cells[sm].state for sm in (61, 70, 86, 75, 120)] == [
        "ran",
        "fails",
        "proved",
        "not-tested",
        "fails",
    ]


def test_a_reports_coverage_fills_the_other_cells_and_a_run_fills_only_its_own(tmp_path):
    coverage = {
        61: {"verdict": "partial", "driver": "450.80.02", "reason": "libx.so is lost."},
        70: {"verdict": "unknown", "reason": "liby.so cannot be read."},
        75: {"verdict": "fails", "reason": "libz.so has no code."},
        80: {
            "verdict": "jit",
            "driver": "515",
            "older": [{"verdict": "fails", "driver": "450.80.02"}],
        },
        86: {"verdict": "native", "driver": "455.23"},
        89: {"verdict": "native", "driver": "520.56.06"},
    }
    cells = entry_of(tmp_path, [report(sm=86) | {"coverage": coverage}]).cells
    assert [(cells[sm].kind, cells[sm].to_json()["driver"]) for sm in coverage] == [
        *[("partial", "455.23"), ("unknown", None), ("fails", None)],
        *[("jit", "515"), ("ran", "455.23"), ("proved", "520.56.06")],
    ]
    failed = entry_of(tmp_path, [report(static="failed") | {"coverage": coverage}]).cells
    assert {(cell.state, cell.fit.lowest) for cell in failed.values()} == {("fails", None)}


def test_an_accepted_finding_stays_visible_and_holds_only_while_the_row_accepts_it(tmp_path):
    findings = [
        Finding(
            "arch-not-built", "warning", "libfoo.so lacks sm_86.", remedy="Allowed: unused"
        ).to_json(),
        Finding("cublas-unpatched", "warning", "It is the first cuBLAS.").to_json(),
    ]
    reports = [report() | {"findings": findings, "allow": {"libfoo.so": "unused"}}]
    made = grid_of(tmp_path, reports, allow="libfoo.so: unused")
    for page in (to_html(made), to_markdown(made).replace("\\", "")):
        assert "proved*" in page
        assert "libfoo.so lacks sm_86. Allowed: unused" in page
    assert "[cublas-unpatched] It is the first cuBLAS." in to_html(made)
    assert entry_of(tmp_path, reports).cells[86].state == "not-tested"


def test_a_report_does_not_hold_for_tests_that_came_later(tmp_path):
    (tmp_path / "smoke").mkdir()
    (tmp_path / "smoke/test_new.py").write_text("def test_new(): pass")
    assert entry_of(tmp_path, [report()]).cells[86].state == "not-tested"


def test_a_digest_is_shown_only_for_the_image_that_was_verified(tmp_path):
    assert entry_of(tmp_path, [report()], [pushed()]).command == f"docker pull r.example/c@{DIGEST}"
    assert (
        entry_of(tmp_path, [report()], [pushed(build="b")]).command == "cudamatrix build cu117-sm86"
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """With results laid out as CI's artifacts are, and its catalogue in site/."""
    rows = [TORCH, PLAIN, "{cuda: 13.0, torch: 2.11.0, arch: 90}"]
    folder = locked_project(tmp_path_factory.mktemp("catalogue"), *rows)
    inputs = cli("jobs", "--inputs", "--json", cwd=folder, status=0).json["inputs"]
    files = {
        "cuda/cu117-sm61/report.json": report("cu117-sm61", inputs["cu117-sm61"]),
        "cuda/cu117-sm86/report.json": report("cu117-sm86", inputs["cu117-sm86"]),
        "cuda/cu117-sm86/pushed.json": pushed(),
        "sm86/cu117-sm86/report.json": report("cu117-sm86", inputs["cu117-sm86"], sm=86),
        "sm86/cu112-sm86/report.json": report(
            "cu112-sm86", inputs["cu112-sm86"], static="failed", detail=MARKUP
        ),
    }
    for name, data in files.items():
        (folder / "results" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "results" / name).write_text("\ufeff" + json.dumps(data))
    cli("report", "site", "--results=results", cwd=folder, status=0)
    return folder


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as page:
        yield page


@pytest.fixture
def page(browser, project):
    browser.open((project / "site/index.html").as_uri())
    return browser


def test_markdown(project):
    lines = (project / "site/catalogue.md").read_text().splitlines()
    (row,) = [line for line in lines if line.startswith("| `cu117-sm86`")]
    assert row.endswith(
        f"| ✅ ran | ❌ fails | 455.23 | 4.7 GB | `docker pull r.example/c@{DIGEST}` |"
    )
    assert lines[-1].startswith("- `cu112-sm86` on sm_86: `audit-gpu-code: </td>")
    assert lines[-1].count("`") == 4


def test_the_next_catalogue_takes_over_what_still_holds(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    cli("report", "again", "--results=site", cwd=tmp_path, status=0)
    assert (tmp_path / "again/index.html").read_text() == (project / "site/index.html").read_text()
    write_matrix(
        tmp_path,
        "{cuda: 11.7, torch: 2.0.1, arch: 86, env: {A: b}}",
        "{cuda: 11.2, arch: 86, pip: [x]}",
    )
    for image in cli("report", "again", "--results=site", "--json", cwd=tmp_path, status=0).json[
        "images"
    ]:
        assert (image["cells"]["86"]["state"], image["digest"], image["size"]) == (
            "not-tested",
            None,
            None,
        )


@pytest.mark.parametrize("options", [[], ["--results=results/cuda"]])
def test_a_committed_run_counts_and_survives_a_new_lock(project, tmp_path, options):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    shutil.move(tmp_path / "results/sm86/cu117-sm86/report.json", tmp_path / "images/cu117-sm86")
    cli("lock", "cu117-sm86", cwd=tmp_path, status=0)
    images = cli("report", "again", "--json", *options, cwd=tmp_path, status=0).json["images"]
    ran = [image["id"] for image in images if image["cells"]["86"]["state"] == "ran"]
    assert ran == ["cu117-sm86"]


def test_each_shipped_report_is_a_run_of_the_recorded_id_on_its_gpu():
    """After recording anew, run those images again, or delete their reports and what cites them."""
    paths = sorted(ROOT.glob("images/*/report.json"))
    assert paths
    for path in paths:
        ran = json.loads(path.read_text())
        record = json.loads(path.with_name("expected.json").read_text())
        assert ran["image_id"] == record["images"][0]["image_id"], path
        assert ran["gpu"]["matches_arch"], path
        assert {check["status"] for check in ran["checks"]} == {"passed"}, path
        assert ran["id"] in (ROOT / "docs/tested.md").read_text()


def test_a_damaged_report_is_named(tmp_path):
    write_matrix(tmp_path, PLAIN)
    (tmp_path / ".cudamatrix/cu112-sm86").mkdir(parents=True)
    (tmp_path / ".cudamatrix/cu112-sm86/report.json").write_text("[" * 100_000)
    assert "cu112-sm86/report.json is not" in cli("report", "site", cwd=tmp_path, status=2).err


def test_a_real_report(small, small_verified, tmp_path):
    shutil.copytree(small.folder, tmp_path, dirs_exist_ok=True)
    (image,) = cli("report", "site", "--json", cwd=tmp_path, status=0).json["images"]
    assert image["image_id"] == small.image_id
    assert image["cells"]["61"]["state"] in ("proved", "ran")
    assert all(cell["verdict"] for cell in image["cells"].values())


def test_the_page_asks_for_nothing_and_runs_without_errors(page, project):
    urls = [event["request"]["url"] for event in page.reported("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [
        (project / "site/index.html").as_uri()
    ]
    assert page.reported("Runtime.exceptionThrown") + page.reported("Log.entryAdded") == []
    assert page.visible("tbody .own") == [
        "proved\n450.80.02",
        "ran\n455.23",
        "fails",
        "\N{EN DASH}",
    ]


def test_a_visitor_gets_the_line_that_runs_the_best_image(page):
    page.type("#gpu", "rtx3090")
    page.type("#driver", "Driver Version: 535.104.05   CUDA Version: 12.2")
    # cu112-sm86 is built for it too, but failed its checks.
    assert (page.visible("thead [data-sm]"), page.visible("tbody button")) == (
        ["sm_86"],
        ["cu117-sm86"],
    )
    line = f"docker run --rm -it --gpus all --shm-size=8g r.example/c@{DIGEST}"
    assert page.visible("#line, #proof") == [line, "It ran on such a GPU."]

    page.call(
        "Runtime.evaluate", expression="document.querySelector('#copy').click()", userGesture=True
    )
    page.type("#gpu", " ")
    assert (len(page.visible("tbody button")), page.visible("#line")) == (4, [])
    page.call("Input.dispatchKeyEvent", type="keyDown", commands=["selectAll", "paste"])
    assert page.evaluate("document.querySelector('#gpu').value") == line


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("gpu=H100&driver=535", "needs a newer driver. cu130-sm90 starts at 580.65.06."),
        ("gpu=1080ti&driver=R590", "has dropped sm_61"),
        ("gpu=B200&framework=torch", "No image with PyTorch serves sm_100."),
        ("gpu=H100&driver=12.2", "is a CUDA version"),
        ("gpu=GH200", "No Arm image serves sm_90."),
        ("gpu=Radeon&framework=x&runtime=y", "Radeon is an AMD GPU"),
        ("gpu=<b>amd</b>", "<b>amd</b> is an AMD GPU"),
    ],
)
def test_the_page_says_why_it_offers_nothing(browser, project, query, answer):
    browser.open(f"{(project / 'site/index.html').as_uri()}?{query}")
    assert answer in browser.visible("#answer")[0]
    assert browser.visible("#line") + browser.reported("Runtime.exceptionThrown") == []


def test_an_image_opens_and_a_reports_text_stays_text(page):
    assert page.visible("dd") == []
    page.evaluate("for (const button of document.querySelectorAll('button')) button.click()")
    assert {DIGEST, f"fails: audit-gpu-code: {MARKUP}"} <= set(page.visible("dd"))
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("name", ["index.html", "catalogue.md", "evidence.json"])
def test_only_our_own_files_are_replaced(tmp_path, name):
    write_matrix(tmp_path, "{cuda: 12.6, arch: 86}")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / name).write_text("the user's")
    assert "did not write it" in cli("report", "site", cwd=tmp_path, status=2).err
    assert [path.read_text() for path in (tmp_path / "site").iterdir()] == ["the user's"]

    cli("report", "new", cwd=tmp_path, status=0)
    shutil.copytree(tmp_path / "new", tmp_path / "cloned")
    cli("report", "cloned", cwd=tmp_path, status=0)
