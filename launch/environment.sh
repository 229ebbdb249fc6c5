# Sourced by the other scripts: makes .venv when it is missing or out of date, and activates it.
# It has JAX's GPU build if this machine has an NVIDIA GPU. EXTRAS=cuda or EXTRAS= decides instead,
# as on a login node. PYTHON picks the interpreter. VENV and REQUIREMENTS make another environment.
# INSTALL=no installs nothing, and runs this checkout with the `python` on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
if [ -z "${EXTRAS+chosen}" ]; then
    EXTRAS=
    if nvidia-smi --list-gpus >/dev/null 2>&1 || grep -qs ' cuda ' "$venv/installed"; then
        EXTRAS=cuda
    fi
fi
files=("$root/requirements.txt" ${REQUIREMENTS:+"$REQUIREMENTS"})
wanted="$root $EXTRAS $(cat "${files[@]}" "$root/pyproject.toml" | cksum)"

if [ "${INSTALL:-yes}" != no ] && [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    if [ -n "${SLURM_JOB_ID:-}" ]; then
        echo "$venv is missing or out of date, and a Slurm job does not install. On the login" \
            "node, run: EXTRAS=$EXTRAS $root/launch/run.sh --version" >&2
        exit 2
    fi
    release=$(cat "$root/.python-version")
    python=${PYTHON:-python$release}
    if ! "$python" -c "import sys; sys.exit(not sys.version.startswith('$release.'))"; then
        echo "anf_jax needs Python $release. Install it, or name it: PYTHON=/path/to/python $0" >&2
        exit 2
    fi
    echo "Installing into $venv; this takes a minute or two." >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile "${files[@]/#/--requirement=}" \
        --editable "$root${EXTRAS:+[$EXTRAS]}"
    echo "$wanted" >"$venv/installed"
fi
if [ "${INSTALL:-yes}" = no ]; then
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
else
    export PATH=$venv/bin:$PATH
fi
# Modules are compiled when first imported. If that is not kept, every start takes twice as long.
unset PYTHONDONTWRITEBYTECODE
