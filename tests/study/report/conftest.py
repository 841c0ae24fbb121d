import matplotlib.pyplot as plt
import pytest

from tests.study.tasks import get_known_gain_comparison


@pytest.fixture
def comparison():
    yield get_known_gain_comparison()
    plt.close("all")
