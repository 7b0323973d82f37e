# shellcheck shell=bash
# What the scripts that build a package, an image or a Debian root share.

export PATH=$PATH:/usr/sbin:/sbin
SUITE=bookworm

usage() { sed -n '2,/^set /s/^# //p' "$0"; }
die() { echo "${0##*/}: $*" >&2; exit 1; }
misuse() { echo "${0##*/}: $* (try --help)" >&2; exit 2; }

# Usage: need PROGRAM:PACKAGE...
need() {
  local pair missing=()
  for pair; do command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  ((${#missing[@]} == 0)) || die "install these first: apt-get install ${missing[*]}"
}

# Usage: bootstrap DIR [MMDEBSTRAP_OPTION]...
# It reaches the mirror as this machine's apt does, and leaves no trace of this machine in DIR.
bootstrap() {
  local settings mirror=${DEBIAN_MIRROR:-http://deb.debian.org} parts='main non-free-firmware'
  settings=$(apt-config dump Acquire::{http,https}::Proxy Acquire::Check-{Date,Valid-Until})
  # Merging /usr at once saves installing Perl to do it.
  mmdebstrap --mode=root --variant=essential --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
    --aptopt="${settings}Acquire::Retries \"3\";" "${@:2}" \
    "$SUITE" "$1" "deb $mirror/debian $SUITE $parts" "deb $mirror/debian $SUITE-updates $parts" \
    "deb $mirror/debian-security $SUITE-security $parts" >&2 </dev/null
  rm -f "$1"/etc/{apt/apt.conf.d/99mmdebstrap,apt/sources.list,hostname,resolv.conf}
}

# Usage: cached_bootstrap DIR CACHE PACKAGES DPKG_CFG CLEAN
# Runs bootstrap and then the function CLEAN. Unless CACHE is empty, the result is kept in that
# directory, and a later call with the same packages and options only unpacks it.
cached_bootstrap() {
  local saved
  saved=$2/$({ echo "$SUITE $3"; cat "$4"; } | sha256sum | cut -c-16).tar
  if [[ $2 && -f $saved ]]; then
    mkdir "$1"
    tar --extract --numeric-owner --file "$saved" --directory "$1"
    return
  fi
  bootstrap "$1" --include="$3" --dpkgopt="$4"
  "$5"
  if [[ $2 ]]; then
    mkdir -p "$2"
    tar --create --numeric-owner --file "$saved.new" --directory "$1" .
    mv "$saved.new" "$saved"
  fi
}

# Usage: install_deb DIR PACKAGE.deb
install_deb() {
  cp "$2" "$1/forebay.deb"
  chroot "$1" dpkg --install /forebay.deb >/dev/null ||
    die "Debian $SUITE does not take $2: build it there"
  rm "$1/forebay.deb"
}

# Usage: archive DIR
# Writes DIR to standard output as an initrd that boots into systemd.
archive() {
  ln -sf sbin/init "$1/init"
  (cd "$1" && find . -print0 | LC_ALL=C sort -z | cpio --null --create --format newc --quiet)
}
