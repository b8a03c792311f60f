import pytest

from . import harness


@pytest.fixture(scope="session")
def browser():
    with harness.chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with harness.new_page(browser) as page:
        yield page


@pytest.fixture(scope="session")
def lab():
    with harness.lab_server() as server:
        yield server


@pytest.fixture(scope="session")
def app_server():
    with harness.app_server() as server:
        yield server


@pytest.fixture
def app(page, app_server):
    """A page with `gpumodel app` freshly loaded."""
    harness.open_app(page, app_server)
    return page
