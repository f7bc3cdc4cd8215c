"""A pytest plugin: with CI=true every skip is a failure, so a missing tool cannot silently disable tests."""

import os

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_privileges: may skip in CI too, as no installation can grant them")


def fail_if_skipped_in_ci(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        path, line_number, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{path}:{line_number}: {reason}\nA skip is a failure when CI=true."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("needs_privileges") else fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))
