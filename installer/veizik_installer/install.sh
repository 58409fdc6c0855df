#!/bin/sh
# Installs a signed veizik client, which brings its own Python.
#
#   sh install.sh [--prefix DIR] [--system] [--source ADDRESS]
#
# It fetches one archive, compares it with the digest below, unpacks it in a temporary folder, and
# hands over to the client, which checks the archive against the publisher's signed index.

# A shell reads up to the closing brace before it runs anything, so a cut copy does nothing.
{
set -eu

# shellcheck disable=SC1003,SC1111,SC1112,SC2016,SC2089 # A name may hold any character.
product=@product@
# shellcheck disable=SC2016
source=@source@
root_sha256=@root_sha256@
# Each line has a platform, a GitHub tag, a file, its SHA-256, and the KiB that unpacking it takes.
clients=@clients@

fail() {
    printf 'error: %s\n%s\n' "$2" "$3" >&2
    exit "$1"
}

has() {
    command -v "$1" >/dev/null 2>&1
}

fetch() {
    case $source in
    /*) cp "$source/$file" "$archive"; return ;;
    github:*) url=${VEIZIK_GITHUB_URL:-https://github.com}/${source#github:}/releases/download/$tag ;;
    *) url=${source%/} ;;
    esac
    if has curl; then
        curl -fsSL --retry 3 --netrc-optional -o "$archive" "$url/$file"
    elif has wget; then
        wget -q -O "$archive" "$url/$file"
    else
        fail 1 "Downloading needs curl or wget." "Install either, then try again."
    fi
}

usage="Usage: sh install.sh [--prefix DIR] [--system] [--source ADDRESS]"
prefix='' system=''
if [ -f "$0" ] && [ -f "$(dirname -- "$0")/1.root.json" ]; then
    source=$(dirname -- "$0")
fi
while [ $# -gt 0 ]; do
    case $1 in
    --prefix | --source) [ -n "${2:-}" ] || fail 2 "$1 needs a value." "$usage" ;;
    esac
    case $1 in
    --prefix) prefix=$2; shift ;;
    --prefix=?*) prefix=${1#*=} ;;
    --source) source=$2; shift ;;
    --source=?*) source=${1#*=} ;;
    --system) system=yes ;;
    -h | --help) echo "$usage"; exit ;;
    *) fail 2 "There is no option $1." "$usage" ;;
    esac
    shift
done
case $source in
http://*@* | https://*@*)
    fail 2 "The source's address holds a user name or password." "Put them in ~/.netrc instead." ;;
'') fail 2 "This script does not know where it was downloaded from." \
    "Give the address: curl -fsSL ADDRESS/install.sh | sh -s -- --source ADDRESS" ;;
github:* | https://* | http://*) ;;
*)
    [ -d "$source" ] || fail 2 "There is no folder $source." "Give a folder or an https:// address."
    source=$(CDPATH='' cd -P -- "$source" && pwd)
    ;;
esac
if [ -n "$system" ] && [ "$(id -u)" != 0 ]; then
    fail 2 "--system needs root." "Run the script with sudo, or leave out --system."
fi
for tool in tar gzip sha256sum; do
    has $tool || fail 1 "Installing needs $tool." "Install it, then try again."
done

platform=$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m) file=''
# shellcheck disable=SC2086 # No word has a space or a wildcard.
set -- $clients
while [ $# -gt 0 ]; do
    [ "$1" != "$platform" ] || tag=$2 file=$3 sha256=$4 needed=$5
    shift 5
done
[ -n "$file" ] || fail 6 "There is no $product for $platform." "Ask the publisher."

temporary=${TMPDIR:-/tmp}
elsewhere="Set TMPDIR to another folder, as in: export TMPDIR=\"\$HOME\""
work=$(mktemp -d "$temporary/veizik-install.XXXXXXXX") ||
    fail 1 "No folder can be made in $temporary." "$elsewhere"
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT
trap 'exit 143' HUP TERM
work=$(CDPATH='' cd -P -- "$work" && pwd)
archive=$work/$file
free=$(df -Pk "$work" 2>/dev/null | { read -r _ && read -r _ _ _ free _ && echo "$free"; }) || true
if [ "${free:-$needed}" -lt "$needed" ] 2>/dev/null; then
    fail 1 "$temporary is too full: installing needs $((needed / 1024 + 1)) MiB there." "$elsewhere"
fi
echo '#!/bin/sh' >"$work/trial" && chmod +x "$work/trial"
"$work/trial" 2>/dev/null || fail 1 "Programs can't run from $temporary (noexec)." "$elsewhere"

printf 'Fetching %s from %s\n' "$product" "$source" >&2
fetch || fail 6 "$file could not be fetched from $source." \
    "Check the source. For a private GitHub repository, ask the publisher for a mirror or a bundle."
digest=$(sha256sum <"$archive")
[ "${digest%% *}" = "$sha256" ] || fail 4 "$file does not have the digest that this script names." \
    "Nothing was installed. Download the script again, and if that fails too, tell the publisher."
mkdir "$work/client"
gzip -dc <"$archive" | (cd "$work/client" && tar -xf -) ||
    fail 1 "$file could not be unpacked in $temporary, which may be full." "$elsewhere"
case $(cat "$work/client/client.json") in
*"$root_sha256"*) ;;
*) fail 4 "$file trusts another publisher's root." "Nothing was installed. Tell the publisher." ;;
esac

set -- install-client --archive "$archive" --source "$source"
[ -z "$prefix" ] || set -- "$@" --prefix "$prefix"
[ -z "$system" ] || set -- "$@" --system
status=0
"$work/client/bin/veizik" "$@" || status=$?
[ $status != 127 ] || fail 1 "$product can't start on this system." "It needs a Linux with glibc."
exit $status
}
