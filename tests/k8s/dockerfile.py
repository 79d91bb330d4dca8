"""Parses the Dockerfile and the version constraints that it installs."""

import re
import shlex
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCKERFILE_TEXT = (REPOSITORY_ROOT / "k8s" / "Dockerfile").read_text()
INSTRUCTIONS = re.findall(r"^([A-Z]+) (.*)$", DOCKERFILE_TEXT.replace("\\\n", ""), re.MULTILINE)


def get_instruction_argument(instruction, containing=""):
    """Return the argument of the only `instruction` whose argument includes `containing`."""
    [argument] = (text for name, text in INSTRUCTIONS if name == instruction and containing in text)
    return argument


def get_image_environment():
    return dict(pair.split("=", 1) for pair in shlex.split(get_instruction_argument("ENV")))


def parse_pinned_versions(requirements):
    """Return the versions, without local labels such as `+cpu`, by normalized package name."""
    pins = re.findall(r"^([\w.-]+)==([^+\s]+)", requirements, re.MULTILINE)
    return {re.sub("[_.]", "-", name).lower(): version for name, version in pins}


CONSTRAINTS = parse_pinned_versions((REPOSITORY_ROOT / "constraints.txt").read_text())
