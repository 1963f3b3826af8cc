"""Builds a CPU kernel without launching it, and lists the instructions that clang compiles it to."""

import os
import re
import subprocess

from support.timeouts import SUBPROCESS_TIMEOUT_S


def build_program(cpu, writer, *layouts, **options):
    k = cpu()
    writer(k, *(layout and k.declare_buffer(*layout) for layout in layouts), **options)
    return k.build_program("probe")


def list_instructions(program, *flags):
    command = [os.environ["CC"], "-S", "-O2", *flags, "-xc", "-", "-o", "-"]
    assembly = subprocess.check_output(
        command, input=program.src[2].arg, text=True, timeout=SUBPROCESS_TIMEOUT_S
    )
    return re.findall(r"^\t(\w+)", assembly, re.MULTILINE)
