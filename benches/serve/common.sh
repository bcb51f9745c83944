# What the scripts beside this file share. They need Linux, wrk and curl.
# WEIRGATE names a binary to measure; otherwise a release build is made.

set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PATH=$PATH:/usr/sbin

if [ -z "${WEIRGATE:-}" ]; then
    cargo build --release --features "${features:-cli}" --manifest-path "$here/../../Cargo.toml"
    WEIRGATE=${CARGO_TARGET_DIR:-$here/../../target}/release/weirgate
fi

work=$(mktemp -d)
trap '{ kill $(jobs -p) && kill -CONT $(jobs -p); } 2>/dev/null || true; wait; rm -rf "$work"' EXIT

# start_weirgate COMMAND...: runs it on a free port, and sets $server and $port.
start_weirgate() {
    : >"$work/log"
    "$@" --listen 127.0.0.1:0 2>>"$work/log" &
    server=$!
    until port=$(grep -oP 'listening address=127.0.0.1:\K\d+' "$work/log"); do
        kill -0 $server 2>/dev/null || { cat "$work/log" >&2; exit 1; }
        sleep 0.05
    done
}

# free_port: prints a port below the ephemeral range that no socket has.
free_port() {
    local port
    while port=$((20000 + RANDOM % 12000)); grep -qs "$(printf ':%04X ' $port)" /proc/net/tcp /proc/net/tcp6; do :; done
    echo $port
}

# metric PORT SERIES: its value on the server at that port.
metric() { curl -fsS --noproxy '*' "http://127.0.0.1:$1/metrics" | awk -v series="$2" '$1 == series { print $2 }'; }

# field FILE NAME: one of the totals that wrk.lua has printed.
field() { grep -oP "\\b$2=\\K\\d+" "$1"; }
