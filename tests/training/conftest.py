import pytest
from training_helpers import bright_bars


@pytest.fixture(scope="session")
def bars():
    return bright_bars()
