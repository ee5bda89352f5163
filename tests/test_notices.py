import logging
from types import SimpleNamespace

from dunnock import notices


def test_a_log_of_slow_work_has_each_percent_and_a_line_a_minute(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(notices, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with caplog.at_level(logging.INFO, "dunnock"), notices.Progress("Work", 10_000) as progress:
        for clock.now in range(201):
            progress.reach(clock.now)
    assert caplog.messages == [f"Work: {percent}%" for percent in (0, 0, 1, 1, 2)]
