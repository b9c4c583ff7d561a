#!/usr/bin/env bash
# Installs pipespan in an empty environment outside the checkout, and uses it as the README says.
# Usage: check_package.sh PYTHON wheel|sdist|git
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

build() { "$python" -m build --no-isolation --outdir dist "$@" >build.log 2>&1 || { cat build.log; exit 1; }; }

case $2 in
  # The wheel is made from the sdist. Its native sources are the checkout's, so their build is too.
  wheel) build --sdist "$root"
         mkdir source && tar -xzf dist/*.tar.gz -C source --strip-components 1
         diff -r -x '*.so' -x __pycache__ "$root/_native" source/_native
         mkdir source/build && cp -Rp "$root/build/cython" source/build
         for built in "$root"/build/lib.*/_native; do
           into=source/${built#"$root"/} && mkdir -p "$into" && cp -Rp "$built"/. "$into"
         done
         build --wheel source
         package=$(echo dist/*.whl) ;;
  sdist) build --sdist "$root"
         package=$(echo dist/*.tar.gz) ;;
  git) package="git+file://$root" ;;
  *) echo "install from wheel, sdist or git, not $2" >&2; exit 2 ;;
esac
"$python" -m venv env
env/bin/pip install --quiet "$package"

awk '/^```python/ {on = 1; next} /^```/ {on = 0} on' "$root/README.md" >example.py
env/bin/python example.py | grep STARVED
env/bin/pipespan report pipespan-*.parquet | grep bottleneck
env/bin/pipespan export pipespan-*.parquet -o report.html
test -s report.html

echo 'MINE = True' >export.py
echo 'import export, datapipes; assert export.MINE; list(datapipes.IterableWrapper("ab"))' >mine.py
PYTHONPATH=. env/bin/pipespan run -o run mine.py 2>&1 | grep IterableWrapper
PIPESPAN_DIR=hooked env/bin/python mine.py 2>&1 | grep IterableWrapper
test -f env/lib/*/site-packages/datapipes/py.typed -a -f env/lib/*/site-packages/_native/recording/span.pyi
echo "installing from the $2 works"
