#!/usr/bin/env bash
# Make a virtual environment with bundlerec in it. Needs no root, and is quick when repeated.
#
#   launcher/setup.sh                 one process
#   launcher/setup.sh distributed     and TorchRec, FBGEMM and DeepSpeed, for this host's hardware
#   launcher/setup.sh dev             and the sweeper, and the tools for tests and checks
#
# BUNDLEREC_VENV   where it goes (default: .venv in the checkout)
# BUNDLEREC_HOST   cpu or gpu, if the jobs run on other hardware than this host's
# PYTHON           the interpreter, 3.11 or later (default: python3)
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${BUNDLEREC_VENV:-$root/.venv}

case ${1:-} in
    "") extras= ;;
    distributed) extras='[distributed]' ;;
    dev) extras='[distributed,dev]' ;;
    *) echo "usage: $0 [distributed|dev]" >&2; exit 2 ;;
esac
packages=(torch==2.13.0 --editable "$root$extras")
host=${BUNDLEREC_HOST:-$(nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)}
if [[ -n $extras && $host == cpu ]]; then
    packages+=("$root/launcher/fbgemm-cpu")
fi

[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
echo "installing bundlerec$extras in $venv" >&2
"$venv/bin/pip" install --quiet "${packages[@]}" >&2
