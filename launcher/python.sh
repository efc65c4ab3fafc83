# Sets $python to that of BUNDLEREC_VENV, else of .venv in the checkout, else to the active one. Source it.
python=${BUNDLEREC_VENV:-$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv}/bin/python
[[ -n ${BUNDLEREC_VENV:-} || -x $python ]] || python=python3
