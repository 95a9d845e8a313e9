#!/usr/bin/env bash
# What the suites share. A suite's `run` sources it, and is then at the root of the repository.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

: "${WEIRLINE_BINARY:?run the suite through tests/system/run, or name the binary in WEIRLINE_BINARY}"
# What a suite installs is kept here between runs.
tools=$(realpath -m "${CARGO_TARGET_DIR:-target}/system")
mkdir -p "$tools"
export PYTHONDONTWRITEBYTECODE=1

# Puts a Python environment with the suite's requirements.txt first on the PATH.
python_environment() {
    local wanted=tests/system/$1/requirements.txt home=$tools/$1-python
    if ! cmp -s "$wanted" "$home/requirements.txt"; then
        python3 -m venv --clear "$home"
        "$home/bin/pip" install --quiet --no-compile --disable-pip-version-check --requirement "$wanted"
        cp "$wanted" "$home/requirements.txt"
    fi
    export PATH=$home/bin:$PATH
}

# Installs the suite's package.json, and names the result in NODE_PATH.
node_environment() {
    local wanted=tests/system/$1/package.json home=$tools/$1-node
    if ! cmp -s "$wanted" "$home/installed.json"; then
        mkdir -p "$home"
        cp "$wanted" "$home/package.json"
        npm install --prefix "$home" --silent --no-audit --no-fund --ignore-scripts
        cp "$wanted" "$home/installed.json"
    fi
    export NODE_PATH=$home/node_modules
}

# Runs the ignored tests of a target in tests/e2e. Further arguments go to the test program.
# Selecting the whole workspace keeps the features, and so the build, of `cargo test --workspace`.
rust_suite() {
    "${CARGO:-cargo}" test --workspace --locked --test "$1" -- --ignored "${@:2}"
}

# Installs the tools that build and lint the TypeScript SDK, in its own folder.
typescript_environment() (
    flock 8
    local home=net/typescript
    if ! cmp -s "$home/package-lock.json" "$home/node_modules/installed.json"; then
        npm ci --prefix "$home" --silent --no-audit --no-fund --ignore-scripts
        cp "$home/package-lock.json" "$home/node_modules/installed.json"
    fi
) 8>"$tools/typescript.lock"
