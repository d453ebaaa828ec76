import pytest

EXPECTED = "1.0 4.0 6.0 4.0 1.0"


def test_heat_on_the_cpu(host):
    assert host.check_output("heat --cpu") == EXPECTED


@pytest.mark.gpu
def test_heat_on_the_gpu(host):
    assert host.check_output("heat") == EXPECTED
