# Sourced from the repository's root. `need PROGRAM...` installs those that are not on PATH.

export PATH="$PATH:/usr/sbin:$PWD/.tools/conda/bin:$PWD/.tools/cargo/bin"

has() { command -v "$1" >/dev/null; }

apt_get() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends "$@" >/dev/null
}

# Installs the first of these Debian packages that this system offers.
from_debian() {
    has apt-get || return 1
    [[ -n ${apt_is_current-} ]] || apt_get update || true
    apt_is_current=1
    local package
    for package in "$@"; do
        if apt-get --simulate install "$package" >/dev/null 2>&1; then
            apt_get install "$package"
            return
        fi
    done
    return 1
}

from_conda() {
    has micromamba || return 1
    local verb=create
    [[ ! -d .tools/conda/conda-meta ]] || verb=install
    micromamba "$verb" -y -q -p "$PWD/.tools/conda" -c conda-forge "$1"
}

need() {
    local program
    for program in "$@"; do
        has "$program" && continue
        echo "installing $program"
        case $program in
            cargo-*) cargo install -q --debug --locked --root .tools/cargo "$program" ;;
            faketime) from_debian faketime || from_conda libfaketime ;;
            python3) from_debian python3-venv || from_conda python ;;
            node) from_debian nodejs || from_conda nodejs ;;
            npm) from_debian npm || from_conda nodejs ;;
            unshare) from_debian util-linux || from_conda util-linux ;;
            promtool) from_debian promtool prometheus || from_conda prometheus ;;
            etcd) from_conda etcd ;;
            kube-apiserver) from_conda kubernetes-server ;;
            kubectl) from_conda kubernetes-client ;;
            *) from_debian "$program" || from_conda "$program" ;;
        esac || true
        if ! has "$program"; then
            echo "cannot install $program: put it on PATH, or install micromamba to fetch it from conda-forge" >&2
            return 1
        fi
    done
}

# Installs the Python packages of these requirements files into .tools/venv.
need_python() {
    if [[ ! -x .tools/venv/bin/pip ]]; then
        need python3
        python3 -m venv --clear .tools/venv || { from_debian python3-venv && python3 -m venv --clear .tools/venv; }
    fi
    local file
    for file in "$@"; do
        .tools/venv/bin/pip install -q --disable-pip-version-check -r "$file"
    done
}
