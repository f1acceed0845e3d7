# Sourced by the other scripts: enters the repository's root and a Python environment with the
# test dependencies, which it creates on first use. It needs no root.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export NORMKIT_CACHE="${NORMKIT_CACHE:-$HOME/.cache/normkit}"
environment="$NORMKIT_CACHE/test-environment"

if [[ ! -x "$environment/bin/uv" ]]; then
    python3 -m venv "$environment"
    "$environment/bin/pip" install --quiet --disable-pip-version-check uv
fi
source "$environment/bin/activate"
uv pip install --quiet --group test

# One set of packages and features for every command, so that each crate is compiled once.
build=(--release --locked --workspace --features normkit/ndarray,normkit-cli/cuda,normkit-cli/wgpu)
built="$(mkdir -p "${CARGO_TARGET_DIR:-target}" && cd "${CARGO_TARGET_DIR:-target}" && pwd)/release"
export PATH="$built:$PATH" PYO3_BUILD_EXTENSION_MODULE=1
shopt -s extglob
