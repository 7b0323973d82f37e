# shellcheck shell=bash
# Installs the tools that tools/test needs. Each function does nothing if its tools are there.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/forebay-test
AZURITE_VERSION=3.37.0
S3S_FS_VERSION=0.14.1

apt_get() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

need_packages() {
  local package missing=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Install the likes of these yourself: $*" >&2
    return
  fi
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  apt_get update
  apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

is_debian_12() { grep -qx VERSION_CODENAME=bookworm /etc/os-release; }

need_rust_components() {
  { cargo fmt --version && cargo clippy --version; } &>/dev/null ||
    rustup component add rustfmt clippy
}

# Puts the programs in tools/requirements.txt, and a python3 with its libraries, on the PATH.
need_python() {
  local venv=$cache/venv
  if ! cmp -s tools/requirements.txt "$venv/requirements.txt"; then
    need_packages python3 python3-venv
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check -r tools/requirements.txt
    cp tools/requirements.txt "$venv/"
  fi
  PATH=$venv/bin:$PATH
}

can_get_minio() {
  [[ -n ${FOREBAY_TEST_MINIO:-} || -x $cache/minio/bin/minio ]] || command -v micromamba >/dev/null
}

need_minio() {
  [[ -z ${FOREBAY_TEST_MINIO:-} ]] || return 0
  export FOREBAY_TEST_MINIO=$cache/minio/bin/minio
  [[ -x $FOREBAY_TEST_MINIO ]] ||
    micromamba create --yes --quiet --prefix "$cache/minio" --channel conda-forge minio-server
}

# Needs need_python. Fails if Hugging Face cannot be reached.
need_model() {
  local model=$cache/distilgpt2
  [[ -z ${FOREBAY_TEST_MODEL:-} ]] || return 0
  [[ -s $model/model.safetensors ]] ||
    HF_HUB_DISABLE_TELEMETRY=1 python3 -c 'import sys, huggingface_hub as hub
hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors", local_dir=sys.argv[1])' "$model" ||
    return
  export FOREBAY_TEST_MODEL=$model
}

can_get_azurite() {
  [[ -n ${FOREBAY_TEST_AZURITE:-} || -x $cache/azurite/bin/azurite-blob ]] ||
    command -v micromamba >/dev/null
}

# It needs a later Node.js than Debian 12 has.
need_azurite() {
  local prefix=$cache/azurite
  [[ -z ${FOREBAY_TEST_AZURITE:-} ]] || return 0
  export FOREBAY_TEST_AZURITE=$prefix/bin/azurite-blob
  [[ ! -x $FOREBAY_TEST_AZURITE ]] || return 0
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge nodejs=22
  PATH=$prefix/bin:$PATH npm install --global --prefix "$prefix" --ignore-scripts --no-audit \
    --no-fund --loglevel error "azurite@$AZURITE_VERSION"
}

can_get_kubernetes() {
  [[ -n ${FOREBAY_TEST_KUBERNETES:-} || -x $cache/kubernetes/bin/kubelet ]] ||
    command -v micromamba >/dev/null
}

# A directory with helm, etcd, kube-apiserver and kubelet.
need_kubernetes() {
  [[ -z ${FOREBAY_TEST_KUBERNETES:-} ]] || return 0
  export FOREBAY_TEST_KUBERNETES=$cache/kubernetes/bin
  [[ -x $FOREBAY_TEST_KUBERNETES/kubelet ]] ||
    micromamba create --yes --quiet --prefix "$cache/kubernetes" --channel conda-forge \
      kubernetes-helm=4 kubernetes-server=1.34 etcd
}

has_prometheus() { { prometheus --version && promtool --version; } &>/dev/null; }

# Puts prometheus and promtool on the PATH, or fails if apt does not offer them. The packages are
# only unpacked, because installing them would start a server.
need_prometheus() {
  local prefix=$cache/prometheus package
  PATH=$prefix/usr/bin:$PATH
  ! has_prometheus || return 0
  command -v apt-get >/dev/null && apt_get update && mkdir -p "$prefix" || return
  # Releases after Debian 12 have a package for each.
  for package in prometheus promtool; do
    has_prometheus || (cd "$prefix" && apt-get -qq download "$package" &&
      dpkg-deb --extract "$package"_*.deb . && rm "$package"_*.deb) || return
  done
}

need_s3s_fs() {
  cargo install --locked --debug --root "$cache/s3s-fs" --features binary "s3s-fs@$S3S_FS_VERSION"
}

# Fails if apt does not offer one of them.
need_kernels() {
  local series
  for series; do
    hw-tests/guest --kernel "$series" --prepare 2>/dev/null ||
      { apt_get update && hw-tests/guest --kernel "$series" --prepare; } || return
  done
}
