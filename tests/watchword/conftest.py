import pytest
from click.testing import CliRunner

from watchword.cli.main import main


@pytest.fixture
def watchword(tmp_path, monkeypatch):
    """Runs the command in an empty folder. An exception that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, stdin=None: CliRunner().invoke(
        main, list(map(str, arguments)), stdin, catch_exceptions=False
    )
