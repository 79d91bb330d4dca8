# The runtime environment for `ray job submit`, run from the repository's root. The cluster provides
# the dependencies, and the job uploads the package and the specs. Ray logs and displays this file,
# so it must not contain secrets.
working_dir: .
excludes: # Ray also excludes .git, .venv and the patterns in .gitignore.
  [/docs, /tests, /results, .env,
   # The large result files, in case --out is another directory.
   stages/, trials/, retraining/, "mlflow.*", report.html, weights.safetensors]
env_vars:
  PYTHONPATH: platform
  RAY_JOB_STOP_WAIT_TIME_S: "100" # Time to finish the epoch and checkpoint after `ray job stop`.
config:
  # Nodes on one machine extract the upload into the same directory. An eager install would do so
  # while the driver imports from that directory.
  eager_install: false
