#!/usr/bin/env bash
# The CUDA tests, and the speed targets that need a GPU. Needs the `dev` extra, and youshu.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source launcher/python.sh
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")' || exit
"$python" -m pytest tests/test_cuda.py
tests=$?
"$python" -m benchmarks.speed --only steps accuracy decoding waits compiling && exit $tests
