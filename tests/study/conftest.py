import pytest

from fracax.study._execution.executor import TrialExecutor


@pytest.fixture
def trained_trials(monkeypatch):
    """The trials that were trained, excluding those repeated to verify a directory."""
    trials, run = [], TrialExecutor.run_trials

    def record_and_run(self, new):
        return run(self, (trials.append(trial) or trial for trial in new))

    monkeypatch.setattr(TrialExecutor, "run_trials", record_and_run)
    return trials
