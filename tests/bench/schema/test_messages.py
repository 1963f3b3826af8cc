"""The stored names of cases and worker messages, which other commits and saved baselines depend on."""

import json
import subprocess
from dataclasses import asdict, dataclass, replace

import pytest

from bench.runner.source import PROJECT_ROOT
from bench.schema.case import Case, decode_case, encode_case
from bench.schema.encoding import encode_record
from bench.schema.messages import (
    PROTOCOL_VERSION,
    ProfileRequest,
    RooflineRequest,
    SampleRequest,
    SetupRequest,
    decode_reply,
)
from bench.storage import results_file
from minigpt.config import PRESETS, Config

from support.gate_fakes import run_compare

RELEASE_0_2_0 = "b478a3a"


@dataclass(frozen=True)
class ExtendedConfig(Config):
    kv_heads: int = 0


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (SetupRequest({}), {"do": "set_up", "case": {}}),
        (SampleRequest(0.5), {"do": "turn", "seconds": 0.5}),
        (ProfileRequest(0.5), {"do": "profile", "seconds": 0.5}),
        (ProfileRequest(0.5, detailed=True), {"do": "profile", "seconds": 0.5, "detailed": True}),
        (RooflineRequest(2), {"do": "roofline", "threads": 2}),
    ],
)
def test_request_has_wire_format_of_protocol_1(message, expected):
    assert encode_record(message) == expected


def test_reply_without_version_is_decoded_and_unknown_keys_are_ignored():
    reply = decode_reply(b'{"sample": 0.25, "later_key": 1}')
    assert (reply.status, reply.sample_s) == ("ok", 0.25)


@pytest.mark.parametrize(
    ("message", "expected_reason"),
    [({"sample": 1, "protocol": PROTOCOL_VERSION + 1}, "protocol version"), ({"sample": "1"}, "malformed")],
)
def test_incompatible_reply_fails_without_sample(message, expected_reason):
    reply = decode_reply(json.dumps(message).encode())
    assert (reply.status, reply.sample_s) == ("failed", None)
    assert expected_reason in reply.reason


def test_new_config_field_changes_case_id_only_when_set():
    case = Case(size="gpt2", config=PRESETS["gpt2"], batch=1, seq=256, model="gpt2")
    extended = replace(case, config=ExtendedConfig(**asdict(case.config)))
    assert case.id == extended.id == "forward-gpt2-f977f7-tinygrad-fused-fp32-cpu"
    assert encode_case(extended) == encode_case(case)
    assert replace(case, config=replace(extended.config, kv_heads=2)).id != case.id


def test_case_with_unknown_field_is_rejected():
    with pytest.raises(TypeError, match="weight_dtype"):
        decode_case(encode_case(Case()) | {"weight_dtype": "int8"})


def test_compare_against_release_measures_and_profiles_both_sides(tmp_path, monkeypatch):
    command = ["git", "-C", PROJECT_ROOT, "cat-file", "-e", RELEASE_0_2_0]
    if subprocess.run(command, capture_output=True, timeout=60).returncode:
        pytest.skip(f"commit {RELEASE_0_2_0} is not in this clone")
    monkeypatch.chdir(PROJECT_ROOT)
    flags = "--workload matmul --dim 8 --device cpu --budget 0 --threshold 1e9"
    assert run_compare("--against", RELEASE_0_2_0, *flags.split(), "--out", tmp_path) == 0
    (base,), (new,) = (results_file.read_run(tmp_path / side).results for side in ("base", "new"))
    assert (base.status, new.status) == ("ok", "ok")
    assert base.profile.launches == base.launches == new.launches == new.profile.launches
