"""The environment that tinygrad is imported in."""

from minigpt.runtime import environment
from minigpt.system import hardware


def test_nvrtc_version_changes_kernel_cache(monkeypatch):
    monkeypatch.setattr(hardware, "get_device_name", lambda device: "A GPU")
    monkeypatch.setattr(environment, "query_nvrtc_version", iter(["12.8", "12.8", "13.0"]).__next__)
    old, same, new = (environment.build_tinygrad_environment("cuda", {})["CACHEDB"] for _ in range(3))
    assert old == same != new
