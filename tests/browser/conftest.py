import pytest

from . import harness


@pytest.fixture(scope="session")
def browser():
    with harness.chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def lab():
    with harness.lab_server() as server:
        yield server


@pytest.fixture(scope="session")
def lab_page(browser):
    """One page for all notebooks, so that JupyterLab's code is compiled once."""
    with harness.new_page(browser) as page:
        yield page
