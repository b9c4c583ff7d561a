#!/usr/bin/env bash
# Runs the adapters' tests on other releases of torch, datasets and webdataset.
# Usage: on_versions.sh PYTHON install|test TORCH... [-- PYTEST_ARGUMENTS]
# PyPI's torch needs gigabytes of CUDA, so old releases are conda-forge's CPU builds.
set -euo pipefail
cd "$(dirname "$0")/.."

peers() {
  case $1 in
    2.4) echo "datasets==3.0.* webdataset==0.2.*" ;;
    2.7) echo "datasets==3.6.* webdataset==0.2.*" ;;
    2.10) echo "datasets==4.* webdataset==1.0.*" ;;
    2.14) echo "datasets==5.* webdataset==1.0.* torch==2.14.*" ;;
    *) echo "no row for torch $1" >&2; exit 2 ;;
  esac
}

install() {
  local env=$PWD/build/versions/$1 wanted
  wanted=$(peers "$1")
  [ "$env/installed" -nt "$0" ] && [ "$env/installed" -nt requirements-test.txt ] && return
  command -v micromamba >/dev/null || { echo "This needs micromamba on the path." >&2; exit 2; }
  local conda=("python=$minor" pip)
  [[ $wanted == *torch==* ]] || conda+=("pytorch=$1.*=cpu_generic*")
  micromamba create --yes --quiet --prefix "$env" --override-channels --channel conda-forge "${conda[@]}"
  set -f
  "$env/bin/python" -m pip install --quiet --no-compile $wanted \
    backports.zstd chardet click cloudpickle jinja2 more-itertools psutil pyarrow requests threadpoolctl tqdm urllib3 torchdata==0.11.0 \
    hypothesis line_profiler pillow pytest pytest-timeout pytest-xdist
  set +f
  echo "$PWD" >"$env/lib/python$minor/site-packages/checkout.pth"
  touch "$env/installed"
}

run() {
  "build/versions/$1/bin/python" -m pytest "${@:2}" tests/instrument/adapters \
    --ignore tests/instrument/adapters/ray --ignore tests/instrument/adapters/test_grain_adapter.py
}

# The same Python as the checkout's, so that the core is compiled once.
minor=$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
action=$2 versions=()
shift 2
while [ $# -gt 0 ] && [ "$1" != -- ]; do versions+=("$1") && shift; done
for version in "${versions[@]}"; do
  install "$version"
  [ "$action" = install ] || run "$version" "${@:2}"
done
