# Sourced by demo.sh and test.sh: makes .venv in the checkout, installs "$1" there, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python="${PYTHON:-python3}"
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "error: Python 3.11 or later is needed; set PYTHON to one." >&2
  exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
source .venv/bin/activate
echo "Installing into .venv ..."
# A version that the tests have run on, unless the environment has a torch of its own.
pip show --quiet torch 2>/dev/null || pip install --quiet torch==2.13.0
pip install --quiet --editable "$1"
