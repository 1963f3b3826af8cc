"""The worker protocol. `compare --against` sends these requests to the workers of other commits.

Workers of 0.2.0 reject unknown keys, so only replies carry the version, and a new request field must have
a default, which is omitted.
"""

import json
from typing import Any

import msgspec
from msgspec import Struct, field

from bench.schema.profile import Profile
from bench.schema.results import OutputSketch, Status
from bench.schema.roofline import Roofline
from bench.schema.tuning import Candidate, CandidateResult, TunableKernel

PROTOCOL_VERSION = 1  # increase it when an existing key changes its meaning


class _Request(Struct, tag_field="do", omit_defaults=True, forbid_unknown_fields=True):
    pass


class SetupRequest(_Request, tag="set_up"):
    """Compile and verify a case."""

    case: dict[str, Any]  # from `encode_case`
    only_times: bool = False  # skips the verification, the kernels' labels and the fingerprint


class SampleRequest(_Request, tag="turn"):
    """Run the step for about `duration_s`, and return its median time."""

    duration_s: float = field(name="seconds")


class ProfileRequest(_Request, tag="profile"):
    """Time each kernel for about `duration_s`. `detailed` adds a timeline."""

    duration_s: float = field(name="seconds")
    detailed: bool = False


class RooflineRequest(_Request, tag="roofline"):
    """Measure the peaks of the worker's device. It needs no set-up."""

    thread_count: int = field(name="threads")


class KernelsRequest(_Request, tag="kernels"):
    """Copy the inputs of the kernels that `tune` may reschedule, and describe them."""


class CandidatesRequest(_Request, tag="candidates"):
    """Compile, verify and time some schedules of those kernels."""

    candidates: list[Candidate]


Request = SetupRequest | SampleRequest | ProfileRequest | RooflineRequest | KernelsRequest | CandidatesRequest


class Reply(Struct):
    """The reply to any request. Fields that do not apply to the request have their defaults."""

    status: Status = "ok"
    reason: str = ""
    setup_s: float | None = None
    rel_error: float | None = None
    kl_divergence: float | None = None
    threads: int | None = None
    launches: int | None = None
    peak_mb: float | None = None
    search_s: float | None = None
    fallbacks: list[str] = []
    dependency_files: list[str] = field(default_factory=list, name="files")
    fingerprint: str = ""
    outputs: list[OutputSketch] | None = None
    warning: str | None = None
    tinygrad_version: str = ""
    tunable_kernels: list[TunableKernel] = []
    candidate_results: list[CandidateResult] = []
    sample_s: float | None = field(default=None, name="sample")
    profile: Profile | None = None
    roofline: Roofline | None = None
    protocol_version: int = field(default=PROTOCOL_VERSION, name="protocol")


def decode_reply(data: bytes) -> Reply:
    """Return the reply in `data`, or a `failed` one if it is malformed or has another protocol version."""
    message = json.loads(data)  # unlike msgspec's parser, it accepts NaN and lone surrogates
    if (version := message.setdefault("protocol", 1)) != PROTOCOL_VERSION:
        return Reply("failed", f"the worker has protocol version {version}; expected {PROTOCOL_VERSION}")
    try:
        return msgspec.convert(message, Reply)
    except msgspec.ValidationError as error:
        return Reply("failed", f"the worker's reply is malformed: {error}")
