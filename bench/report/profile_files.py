"""Writes a profile's tables, sources, trace and plots."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from bench.analysis import findings
from bench.analysis.case_profile import CaseProfile
from bench.analysis.formatting import format_csv, replace_control_characters
from bench.analysis.fusion import match_fused_kernels
from bench.report.chrome_trace import build_chrome_trace
from bench.report.plots.profile import plot_layers, plot_memory, plot_roofline
from bench.schema.case import encode_case
from bench.schema.encoding import encode_record
from bench.schema.profile import OVERHEAD_LABEL, Profile, encode_profile
from bench.storage import output_files


def write_profile_files(case_profile: CaseProfile, output_directory: Path) -> None:
    texts = {
        "kernels.csv": _format_records(_build_kernel_records(case_profile)),
        "sources.txt": replace_control_characters(_format_sources(case_profile.profile)),
        "trace.json": json.dumps(build_chrome_trace(case_profile)),
        "profile.json": json.dumps(_encode_case_profile(case_profile)),
    }
    if case_profile.unfused:
        texts["fusion.csv"] = _format_records(
            _build_fusion_records(case_profile.unfused, case_profile.profile)
        )
    contents = {name: text.encode() for name, text in texts.items()}
    for draw in (plot_roofline, plot_layers, plot_memory):
        plot = draw(case_profile)
        contents[plot.file] = plot.png
    output_files.write_files(output_directory, contents, supersedes=output_files.PROFILE_NAMES)


def _format_records(records: list[dict[str, Any]]) -> str:
    return format_csv(pd.DataFrame(records))


def _build_kernel_records(case_profile: CaseProfile) -> list[dict[str, Any]]:
    profile, records = case_profile.profile, []
    has_inputs = any(kernel.inputs for kernel in profile.kernels)
    for kernel in profile.kernels:
        bound, program = case_profile.roofline_model.get_bound(kernel), profile.programs[kernel.program]
        records.append(
            {
                "kernel": kernel.name,
                "layer": kernel.layer,
                "calls": kernel.calls,
                "time_ms": kernel.time_s * 1e3,
                "share": kernel.time_s / profile.total_s,
                "flops": round(kernel.flops),
                "bytes": round(kernel.bytes),
                "roofline_share": bound.efficiency,
                "bound": bound.bound,
                "phase": kernel.phase,
                "kind": kernel.kind,
                "fused": "; ".join(kernel.fused),
                "low_ms": kernel.low_s * 1e3,
                "high_ms": kernel.high_s * 1e3,
                "global_size": " ".join(map(str, program.global_size)),
                "local_size": " ".join(map(str, program.local_size)),
                "opts": "; ".join(program.opts),
                "why_no_tensor_cores": kernel.why_no_tensor_cores,
                "program": kernel.program,
            }
            | ({"inputs": kernel.inputs} if has_inputs else {})
        )
    outside = {
        "kernel": OVERHEAD_LABEL,
        "layer": OVERHEAD_LABEL,
        "calls": 0,
        "flops": 0,
        "bytes": 0,
        "bound": "launch",
    }
    outside |= {"time_ms": profile.overhead_s * 1e3, "share": profile.overhead_s / profile.total_s}
    records.append(dict.fromkeys(records[0]) | outside)
    return sorted(records, key=lambda record: -record["time_ms"])


def _build_fusion_records(unfused: Profile, fused: Profile) -> list[dict[str, Any]]:
    return [
        {
            "kernel": fusion.combined_stats.name if fusion.fused else "",
            "layer": fusion.combined_stats.layer,
            "phase": fusion.combined_stats.phase,
            "calls": len(fusion.fused),
            "unfused_calls": len(fusion.unfused),
            "unfused_kernels": " ".join(dict.fromkeys(kernel.name for kernel in fusion.unfused)),
            "unfused_ops": fusion.ops,
            "bytes_saved": round(fusion.compute_saving("bytes")),
            "ms_saved": fusion.compute_saving("time_s") * 1e3,
        }
        for fusion in match_fused_kernels(unfused, fused)
    ]


def _format_sources(profile: Profile) -> str:
    slowest_first = {
        key: profile.programs[key] for key in profile.aggregate_by(lambda kernel: kernel.program)
    }
    return "\n".join(
        f"// {program.name}, program {key}\n"
        f"// opts: {'; '.join(program.opts) or 'none'}\n{program.source.strip()}\n"
        for key, program in slowest_first.items()
    )


def _encode_case_profile(case_profile: CaseProfile) -> dict[str, Any]:
    return {
        "case": encode_case(case_profile.case),
        "commit": case_profile.commit,
        "hardware": case_profile.hardware,
        "threads": case_profile.threads if case_profile.case.device == "cpu" else None,
        "verified": case_profile.verified,
        "utilisation": dict(zip(("flops", "bandwidth"), case_profile.utilization, strict=True)),
        "findings": [finding._asdict() for finding in findings.collect_findings(case_profile)],
        "cautions": list(findings.collect_warnings(case_profile)),
        "rooflines": encode_record(case_profile.rooflines),
        "profile": encode_profile(case_profile.profile),
    }
