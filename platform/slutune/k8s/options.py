"""The options of `slutune k8s` that change the RayJob but not the spec."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from slutune.core.errors import UserError
from slutune.k8s.constants import SHARED_DIRECTORY

_DNS_LABEL_PATTERN = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
# Each option's pattern, and the requirement that its error message states.
_OPTION_RULES = {
    "image": (
        r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*",
        "name an image, such as registry.example.com/slutune:1",
    ),
    "namespace": (
        rf"(?=.{{1,63}}$){_DNS_LABEL_PATTERN}",
        "have up to 63 lowercase letters, digits and inner '-'",
    ),
    "volume": (
        rf"(?=.{{1,253}}$){_DNS_LABEL_PATTERN}(?:\.{_DNS_LABEL_PATTERN})*",
        "name a PersistentVolumeClaim, in lowercase letters, digits and inner '-' and '.'",
    ),
    "memory": (r"[1-9][0-9]{0,3}Gi", "be an integer number of gibibytes, such as 16Gi"),
}


@dataclass(frozen=True, kw_only=True)
class RayJobOptions:
    """Overrides of the RayJob template. A field that is None keeps the default."""

    image: str | None = None
    namespace: str | None = None
    volume: str | None = None
    output_directory: str | None = None
    max_workers: int | None = None
    memory: str | None = None
    has_fixed_workers: bool = False

    def __post_init__(self) -> None:
        for name, (pattern, requirement) in _OPTION_RULES.items():
            value = getattr(self, name)
            if value is not None and not re.fullmatch(pattern, value):
                raise UserError(f"--{name} is {value!r:.80}, but it must {requirement}.")
        if self.output_directory is not None:
            _validate_output_directory(self.output_directory)


def _validate_output_directory(directory: str) -> None:
    # A URI with a password fails this check, so the message must not include the value.
    if not re.fullmatch(r"(s3://(?!/|.*//))?[A-Za-z0-9_./-]+", directory):
        raise UserError(
            f"--out must be a directory in {SHARED_DIRECTORY} or s3://BUCKET/PATH, with only "
            "letters, digits, '_', '.', '-' and '/', because KubeRay inserts it into a shell "
            "script unquoted. Set credentials and the endpoint in the Secret slutune-env, as AWS_* "
            "variables."
        )
    is_shared = PurePosixPath(posixpath.normpath(directory)).is_relative_to(SHARED_DIRECTORY)
    if not is_shared and not directory.startswith("s3://"):
        raise UserError(
            f"--out is {directory}, which would be deleted with the pod. "
            f"Use a directory in {SHARED_DIRECTORY}, or s3://BUCKET/PATH."
        )
