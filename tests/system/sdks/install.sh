#!/usr/bin/env bash
# Builds the two packages as they would be published, for the suites that use them. Source it after common.sh.
# shellcheck disable=SC2154 # common.sh sets `tools`

# Names a new folder outside the checkout in WEIRLINE_SDKS. Its `python` is an environment that has only the wheel, and
# its `node_modules` only the npm package. WEIRLINE_WHEEL may name a wheel that is already built.
install_sdks() {
    WEIRLINE_SDKS=$(mktemp -d)
    export WEIRLINE_SDKS
    trap 'rm -rf "$WEIRLINE_SDKS"' EXIT
    (
        # Two suites may get here at once.
        flock 9
        python_environment sdks
        typescript_environment
        if [ -z "${WEIRLINE_WHEEL:-}" ]; then
            CARGO=$PWD/tests/system/sdks/cargo maturin build --quiet --manifest-path net/python/Cargo.toml \
                --auditwheel skip --compression-method stored --out "$WEIRLINE_SDKS"
        else
            cp "$WEIRLINE_WHEEL" "$WEIRLINE_SDKS"
        fi
        cd net/typescript && npm pack --silent --pack-destination "$WEIRLINE_SDKS" >/dev/null
    ) 9>"$tools/sdks.lock"
    python3 -m venv --without-pip "$WEIRLINE_SDKS/python"
    "$tools/sdks-python/bin/pip" --python "$WEIRLINE_SDKS/python/bin/python" --disable-pip-version-check \
        install --quiet --no-index "$WEIRLINE_SDKS"/weirline-*-cp311-abi3-*.whl
    npm install --prefix "$WEIRLINE_SDKS" --silent --no-audit --no-fund --prefer-offline "$WEIRLINE_SDKS"/weirline-*.tgz
}
