#!/usr/bin/env bash
# Installs the wheel in a Debian root that has only Python, and runs wheel_user.py there. ./run package --check runs this.
# Usage: wheel.sh WHEEL BUILD_DIR
# The root is made once, in BUILD_DIR/wheel-root. Each check gets a new virtual environment in it.
set -euo pipefail

source_dir=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")
wheel=$1
build_dir=$(readlink -f "$2")
debian=$build_dir/wheel-root
certificates=/etc/ssl/certs/ca-certificates.crt

((EUID == 0)) || { echo "error: making a Debian root needs root; run: sudo $0 $*" >&2; exit 1; }

if [[ ! -d $debian ]]; then
    # The wheel needs the C library of the machine that built it, or a later one.
    suite=$(grep --quiet '^ID=debian$' /etc/os-release && sed --quiet 's/^VERSION_CODENAME=//p' /etc/os-release || echo stable)
    echo "Making a root of Debian $suite in $debian"
    rm -rf --one-file-system "$debian.partial"
    unshare --mount debootstrap --variant=minbase --include=python3,python3-venv "$suite" "$debian.partial" \
        >"$debian.log" 2>&1 || { tail "$debian.log" >&2; exit 1; }
    mv "$debian.partial" "$debian"
fi

# pip reaches its index as it does on this machine.
cp --dereference /etc/{resolv.conf,hosts} "$debian/etc"
cp --dereference "${PIP_CERT:-$certificates}" "$debian$certificates"
environment=(HOME=/root PATH=/usr/bin:/bin "PIP_CERT=$certificates" PIP_DISABLE_PIP_VERSION_CHECK=1)
for name in PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_DEFAULT_TIMEOUT {http,https,no}_proxy; do
    [[ -z ${!name:-} ]] || environment+=("$name=${!name}")
done

# The mounts and all processes end with the namespaces. With "offline", the network is loopback alone.
inside() {
    local namespaces=(--mount --pid --fork --kill-child)
    [[ $1 == online ]] || namespaces+=(--net)
    # shellcheck disable=SC2016 # the inner shell expands them
    timeout --foreground --signal KILL 1800 unshare "${namespaces[@]}" bash -ec '
        [[ $2 == online ]] || ip link set lo up
        mount -t proc proc "$1/proc"
        mount --rbind /sys "$1/sys"
        mount -t tmpfs tmpfs "$1/dev/shm"
        exec chroot "$1" env --ignore-environment --chdir /check "${@:3}"' - "$debian" "$1" "${environment[@]}" "${@:2}"
}

rm -rf --one-file-system "$debian/check"
mkdir "$debian/check"
cp "$wheel" "$source_dir"/{tests/checks/wheel_user.py,examples/diloco.py} "$debian/check"
cp "$build_dir/emulated/cuda.so" "$debian/check/emulated_cuda.so"
name=./$(basename "$wheel")

inside offline python3 -m venv venv
inside online venv/bin/pip install --quiet "$name"
inside offline venv/bin/python wheel_user.py alone
echo "Installing the PyTorch extra, which is several GB"
inside online venv/bin/pip install --quiet --no-compile "${name}[torch]"
inside offline venv/bin/python wheel_user.py with-torch
echo "The wheel has passed: $name, $(($(stat --format %s "$wheel") >> 20)) MiB"
