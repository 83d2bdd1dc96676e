#!/usr/bin/env bash
# Runs the tests of one engine in an environment of its own: run.sh NAME [pytest arguments].
# run.sh NAME -- COMMAND runs that command there instead.
# NAME/setup.sh fills the environment that is on PATH, and NAME/env, if there is one, sets variables for the tests.
set -euo pipefail
cd "$(dirname "$0")/../.."
engine=tests/engines/$1
venv=$PWD/.venvs/$1
shift

if ! cmp -s "$engine/setup.sh" "$venv/setup.sh"; then
  "${PYTHON:-python3}" -m venv "$venv"
  PATH=$venv/bin:$PATH bash -euo pipefail "$engine/setup.sh"
  "$venv/bin/pip" install -q pytest
  cp "$engine/setup.sh" "$venv/setup.sh"
fi
export PATH=$venv/bin:$PATH
if [ -n "${WHEEL:-}" ]; then
  # An engine may need a newer Python than the wheel's. It then gets a build of the checkout.
  tag=$(python -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
  case $WHEEL in *-$tag-* | *-abi3-*) ;; *) WHEEL=. ;; esac
  ROWSEED_CUDA=0 pip install -q --no-deps --force-reinstall "$WHEEL"
  # The engine has chosen its own torch.
  python tests/engines/requirements_of.py rowseed torch | pip install -q --no-warn-conflicts -r /dev/stdin
fi
python -c 'import huggingface_hub as hub
hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"])'

# Engines report usage and probe cloud addresses, so they get a network with nothing but loopback.
export HF_HUB_OFFLINE=1 HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} DO_NOT_TRACK=1 GLOO_SOCKET_IFNAME=lo
# Ray asks cloud metadata services where it runs, unless the home folder has this file.
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 HOME=$venv/home
mkdir -p "$HOME" && echo '{}' >"$HOME/ray_bootstrap_config.yaml"
if [ -f "$engine/env" ]; then set -a && . "$engine/env" && set +a; fi
if [ "${1:-}" = -- ]; then shift; else set -- python -m pytest --confcutdir=tests/engines "$engine" "$@"; fi
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' - "$@"
