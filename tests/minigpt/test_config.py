"""Validation of a model's config."""

from dataclasses import replace

import pytest

from minigpt.errors import UsageError


@pytest.mark.parametrize(
    "change",
    [{"heads": 3}, {"layers": 0}, {"dim": 8.0}, {"dropout": 1}, {"norm": "mid"}, {"init": "he"}],
    ids=str,
)
def test_invalid_config_error_names_field(change, tiny_case):
    with pytest.raises(UsageError, match=next(iter(change))):
        replace(tiny_case.config, **change)
