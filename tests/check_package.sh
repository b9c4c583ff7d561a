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

case $2 in
  wheel) "$python" -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }
         package=$(echo dist/*.whl) ;;
  sdist) "$python" -m build --sdist --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }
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
test -f env/lib/*/site-packages/datapipes/py.typed -a -f env/lib/*/site-packages/_native/span.pyi
echo "installing from the $2 works"
