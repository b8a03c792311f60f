"""Several tests call `validate`, which takes 20 s. Its slowest parts are worked out once, and shared."""

import functools
import importlib

import pytest


@pytest.fixture(scope="session", autouse=True)
def one_validation():
    module = importlib.import_module("gpumodel.calibration.validate")
    calibrated_errors, first = module.calibrated_errors, {}

    def shared(training):
        key = tuple(training["id"]), tuple(training["predicted"])
        if key not in first:
            first[key] = calibrated_errors(training)
        return first[key].copy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "calibrated_errors", shared)
        patch.setattr(module, "host_errors", functools.cache(module.host_errors))
        yield
