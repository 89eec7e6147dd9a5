"""Runs a module of tests under unittest or pytest. It is only in memory, since the program could read a file."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any


class BrokenTests(Exception):
    """The tests cannot judge any program."""


class TestsFailed(Exception):
    """Says which test the program failed."""


def run_unittest(tests: ModuleType) -> None:
    import unittest

    suite, result = unittest.defaultTestLoader.loadTestsFromModule(tests), unittest.TestResult()
    if not suite.countTestCases():
        raise BrokenTests("unittest finds no test in its tests.")
    suite.run(result)
    if not result.wasSuccessful():
        raise TestsFailed("a test failed")
    if result.testsRun <= len(result.skipped) + len(result.expectedFailures):
        raise TestsFailed("every test was skipped")


class _Plugin:
    def __init__(self, tests: ModuleType) -> None:
        self.tests, self.passed = tests, 0
        self.failed: list[str] = []
        self.broken: list[str] = []

    def pytest_collect_directory(self, path: Path, parent: Any) -> Any:
        import pytest

        return pytest.Dir.from_parent(parent, path=path)  # as a package, it would be imported with those above it

    def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> Any:
        import pytest

        module = pytest.Module.from_parent(parent, path=module_path)
        module.obj = self.tests
        return module

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        import pytest

        if call.excinfo and call.excinfo.errisinstance(pytest.FixtureLookupError):
            self.broken.append(f"its test {item.originalname} needs a fixture that it does not define.")

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        if warning_message.category.__name__ == "PytestCollectionWarning":
            self.broken.append(f"pytest {warning_message.message}.")

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.passed += report.when == "call" and report.passed
        if report.failed:
            self.failed.append(report.nodeid.rpartition("::")[2].partition("[")[0])  # its parameters stay here


def run_pytest(tests: ModuleType) -> None:
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugin, stand_in = _Plugin(tests), Path(__file__)  # pytest wants a path, and the plugin never lets it be read
    options = ["-x", "--capture=no", "--tb=no", "--assert=plain", "--noconftest", "-c", os.devnull]
    options += [f"--{name}={stand_in.parent}" for name in ("rootdir", "confcutdir")]
    options += ["-o", "python_classes=Test* *Test *Tests"]
    unused = ("cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "stepwise", "unraisableexception")
    status = pytest.main([str(stand_in), *options, *(f"-pno:{name}" for name in unused)], [plugin])
    if plugin.broken or status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise BrokenTests(next(iter(plugin.broken), "pytest finds no test in its tests."))
    if plugin.failed or status != pytest.ExitCode.OK:
        raise TestsFailed(f"{next(iter(plugin.failed), 'pytest')[:80]} failed")
    if not plugin.passed:
        raise TestsFailed("every test was skipped")
