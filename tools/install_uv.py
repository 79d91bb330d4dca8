"""Install the uv executable from its wheel. Usage: install_uv.py VERSION OUTPUT_PATH

It uses only the standard library of any Python 3, because Debian's and Ubuntu's `python3` have
neither pip nor ensurepip by default.
"""

import hashlib
import io
import os
import platform
import re
import sys
import zipfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

TIMEOUT_SECONDS = 60


def download_wheel(version: str) -> bytes:
    index_url = os.environ.get("UV_DEFAULT_INDEX", "https://pypi.org/simple").rstrip("/") + "/uv/"
    system = "macosx" if sys.platform == "darwin" else "manylinux"
    file_name = rf"uv-{re.escape(version)}-py3-none-{system}[\w.]*_{platform.machine()}[\w.]*\.whl"
    with urlopen(index_url, timeout=TIMEOUT_SECONDS) as response:
        link = re.search(rf'href="([^"]*{file_name})#sha256=(\w+)"', response.read().decode())
    if link is None:
        sys.exit(f"{index_url} has no uv {version} wheel for this platform.")
    with urlopen(urljoin(index_url, link[1]), timeout=TIMEOUT_SECONDS) as response:
        wheel = response.read()
    if hashlib.sha256(wheel).hexdigest() != link[2]:
        sys.exit(f"The uv {version} wheel does not match the SHA-256 listed at {index_url}.")
    return wheel


def install_uv(version: str, output_path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(download_wheel(version))) as wheel:
        executable = wheel.read(f"uv-{version}.data/scripts/uv")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(executable)
    output_path.chmod(0o755)


if __name__ == "__main__":
    try:
        install_uv(sys.argv[1], Path(sys.argv[2]))
    except OSError as error:
        sys.exit(f"Cannot install uv: {error}. To use a package mirror, set UV_DEFAULT_INDEX.")
