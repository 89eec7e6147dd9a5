import pytest

from rl_dlm.rewards.grader import Grader


@pytest.fixture(scope="session")
def math_grader():
    """Shared, since its workers take a second to import sympy."""
    with Grader([{"name": "math", "timeout": 2}]) as grader:
        yield grader


@pytest.fixture(scope="session")
def code_grader():
    with Grader([{"name": "code", "timeout": 2}]) as grader:
        yield grader
