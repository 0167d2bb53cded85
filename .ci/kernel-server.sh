# Shared by sanitize and neon: builds tests/kernels/kernel_server.cpp and runs tests against it.

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
server=$folder/kernel_server

# need PROGRAM DEBIAN_PACKAGE
need() {
    command -v "$1" >/dev/null && return
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq -y --no-install-recommends "$2" >/dev/null
}

# build_server CMAKE_OPTION...
build_server() {
    need cmake cmake
    need ninja ninja-build
    cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DKERNELS_SERVER=ON "$@"
    cmake --build "$folder" --target kernel_server
}

# test_server COMMAND PYTEST_ARGUMENT...
test_server() {
    KERNEL_SERVER=$1 QUANTIZE_REQUIRE_NATIVE=1 PYTHONPATH=tests/kernels python -m pytest -p remote_kernels "${@:2}"
}
