import pytest

FIT = "cd /tmp && python /app/fit.py slope=5"


def test_fit_finds_the_slope(host):
    assert host.check_output(FIT).startswith("slope 5.00 on ")


@pytest.mark.gpu
def test_fit_uses_the_gpu(host):
    assert host.check_output(FIT) == "slope 5.00 on cuda"
