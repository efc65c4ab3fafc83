#!/usr/bin/env bash
# The CUDA tests, and the speed targets that need a GPU. Needs the `dev` extra, rclone, and youshu.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source launcher/python.sh
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")' || exit
# Given several GPUs, these also hold N ranks on NCCL equal to one, and end a job in which one rank fails.
"$python" -m pytest --numprocesses=0 tests/test_cuda.py
tests=$?
"$python" -m benchmarks.speed --only steps accuracy decoding waits feeding object_storage compiling && exit $tests
