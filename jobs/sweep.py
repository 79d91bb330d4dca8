"""Runs a sweep as a Ray job. The arguments and exit status are those of `slutune sweep`.

Run from the repository's root:

    ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/sweep.py SPEC --out DIRECTORY
"""

import sys

from slutune.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "sweep")
    main()
