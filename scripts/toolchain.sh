# Sourced by the scripts that build for other targets. It needs micromamba.

# Puts first on the PATH a version of Rust that has the standard library of a target.
use_rust() {
    local toolchain="${NORMKIT_CACHE:-$HOME/.cache/normkit}/rust-$1" verb=create
    if [[ ! -d "$toolchain/lib/rustlib/$2" ]]; then
        if [[ -d "$toolchain" ]]; then verb=install; fi
        micromamba $verb --quiet --yes --prefix "$toolchain" --channel conda-forge \
            "rust=$1" "rust-std-$2=$1"
    fi
    export PATH="$toolchain/bin:$PATH"
}
