# shellcheck shell=bash
# What the scripts share. Source it; do not run it.

checkout=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
target=$(realpath -m -- "${CARGO_TARGET_DIR:-$checkout/target}")
# Debian leaves mke2fs, nft and depmod off an ordinary user's PATH.
[[ :$PATH: == *:/usr/sbin:* ]] || export PATH=$PATH:/usr/sbin

say() { printf '%s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

# Runs a command as root, with the variables that configure aenv, CI and proxies.
as_root() {
    if ((EUID == 0)); then
        "$@"
        return
    fi
    command -v sudo >/dev/null || die "this step needs root; install sudo, or run as root"
    # Listed by name, so that a key never shows in a command line.
    local names
    names=$(compgen -e | grep -iE '^(AENV_.*|CARGO_MANIFEST_DIR|CI|RUST_BACKTRACE|RUST_TEST_THREADS|(https?|no)_proxy)$' | paste -sd,) || true
    sudo ${names:+"--preserve-env=$names"} env "PATH=$PATH" "$@"
}

# Installs those of the named Debian packages that are missing.
install_packages() {
    local package missing=()
    command -v apt-get >/dev/null || die "this script needs Debian or Ubuntu; it uses these packages: $*"
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    # One broken third-party source must not stop us; if ours is the broken one, the next step says so.
    as_root apt-get update -qq >&2 || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}" >&2 </dev/null
}

# What `aenv setup` and `aenv serve` run.
runtime_packages=(ca-certificates debian-archive-keyring e2fsprogs iproute2 kmod nftables qemu-system-x86 xz-utils)
install_runtime_packages() {
    install_packages "${runtime_packages[@]}"
}

# What `cargo build` needs.
install_build_packages() {
    command -v cargo >/dev/null || die "cargo is not on PATH; install Rust with rustup, and run this script without sudo"
    install_packages build-essential libclang-dev
    # For the console's libraries. A Node.js that does not come from Debian has its own.
    command -v npm >/dev/null || install_packages npm
}

# Fills $guest with the kernel and modules from `aenv setup`, building aenv if there is none yet.
guest=$target/setup/guest
prepare_guest() {
    [[ ! -f $guest/release ]] || return 0
    install_runtime_packages
    local binary=$target/release/aenv
    [[ -x $binary || ! -x $target/debug/aenv ]] || binary=$target/debug/aenv
    if [[ ! -x $binary ]]; then
        install_build_packages
        (cd "$checkout" && cargo build --locked --release -p aenv)
    fi
    "$binary" setup --home "${guest%/guest}" --hypervisor emulated
}
