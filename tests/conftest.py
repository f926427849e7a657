from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the real data in ../shared, which is not redistributable")
    return directory


@pytest.fixture
def run(capsys, monkeypatch):
    """Run the command in this process, and return (exit status, standard output, standard error)."""
    from laneweave.cli.app import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["laneweave", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return (exit_.value.code, *capsys.readouterr())

    return run_command
