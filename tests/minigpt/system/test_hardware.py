"""Detecting heterogeneous cores."""

from unittest import mock

import pytest

from minigpt.system import hardware


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, False),
        ({"system/cpu/cpu0/cpu_capacity": "1024", "system/cpu/cpu1/cpu_capacity": "1024"}, False),
        ({"system/cpu/cpu0/cpu_capacity": "446", "system/cpu/cpu1/cpu_capacity": "1024"}, True),
        ({"cpu_atom/cpus": "16-23"}, True),
    ],
)
def test_heterogeneous_cores_on_linux(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "sys", mock.Mock(platform="linux"))
    monkeypatch.setattr(hardware, "_LINUX_DEVICES", tmp_path)
    assert hardware.has_heterogeneous_cores() == expected


@pytest.mark.parametrize(("levels", "expected"), [("2", True), ("1", False), ("", False)])
def test_heterogeneous_cores_on_macos(levels, expected, monkeypatch):
    monkeypatch.setattr(hardware, "sys", mock.Mock(platform="darwin"))
    monkeypatch.setattr(hardware, "_read_sysctl", {"hw.nperflevels": levels}.get)
    assert hardware.has_heterogeneous_cores() == expected
