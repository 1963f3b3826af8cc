"""The roofline and findings of representative cases, as `minigpt-bench profile` reports them."""

from dataclasses import replace

from bench.analysis import findings
from bench.analysis.case_profile import CaseProfile, get_thread_counts
from bench.analysis.formatting import format_number
from bench.analysis.merging import Row
from bench.report.document import Section, build_table
from bench.report.plots import profile
from bench.report.sections.kernels import select_representative_rows

MAX_FINDINGS, MAX_SUMMARY_LINES, MAX_PLOTS = 3, 3, 2


def build_findings_section(rows: list[Row]) -> Section:
    section = Section("findings", "Findings")
    case_profiles = {
        row: case_profile
        for row in select_representative_rows(rows)
        if (case_profile := _build_case_profile(row))
    }
    if not case_profiles:
        return section
    section.notes = [
        "What is worth doing, by the most time that it could save. Findings overlap, so they do not add up. "
        "They rest on a short profile; minigpt-bench profile takes a longer one of a single case."
    ]
    section.notes += dict.fromkeys(
        line
        for case_profile in case_profiles.values()
        for line in findings.collect_roofline_warnings(case_profile)
    )
    records = []
    for row, case_profile in case_profiles.items():
        for rank, finding in enumerate(findings.collect_findings(case_profile)[:MAX_FINDINGS]):
            share = f"{finding.saves_s / case_profile.profile.total_s:.0%}"
            saves = {"saves up to ms": format_number(1e3 * finding.saves_s), "of the step": share}
            details = {"evidence": finding.evidence, "advice": finding.advice}
            records.append({"case": row.name, "finding": finding.title, **saves, **details})
            if not rank and len(section.summary_lines) < MAX_SUMMARY_LINES:
                section.summary_lines.append(
                    f"{row.name}: {finding.title}. That costs up to {share} of the step."
                )
    section.tables = [build_table(records)] if records else []
    for number, (row, case_profile) in enumerate(list(case_profiles.items())[:MAX_PLOTS], 1):
        caption = f"The kernels of {row.name} under the measured limits of its device."
        section.plots.append(
            replace(profile.plot_roofline(case_profile), name=f"roofline-{number}", caption=caption)
        )
    return section


def _build_case_profile(row: Row) -> CaseProfile | None:
    result, stored = row.result, row.run.rooflines.get(row.case.device, {})
    threads, cores = get_thread_counts(result, row.run.machine.get("cores", 1))
    if not result.profile or not {str(threads), str(cores)} <= stored.keys():
        return None
    rooflines = {count: stored[str(count)] for count in (threads, cores)}
    verified = result.rel_error is not None
    return CaseProfile(
        row.case, result.hardware, threads, verified, result.profile, rooflines, commit=row.run.commit
    )
