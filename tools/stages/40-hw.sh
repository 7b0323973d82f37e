# shellcheck shell=bash disable=SC2154
# hw-tests/run, on real kernels in QEMU; it gets the OPTIONs

stage_hw() {
  local server
  need_packages qemu-system-x86 busybox-static cpio kmod xz-utils iproute2 \
    nvme-cli fio erofs-utils squashfs-tools e2fsprogs sudo python3 \
    pciutils rdma-core ibverbs-providers wireguard-tools nfs-common rsync systemd
  need_python
  if ! need_kernels 6.1 6.12; then
    skip 'hw-tests: apt does not offer Linux 6.1 and 6.12 here; docs/testing.md says what to do'
    return
  fi
  if can_get_minio; then
    need_minio
    server=(--minio "$FOREBAY_TEST_MINIO")
  else
    need_s3s_fs
    skip 'the keys in hw-tests that s3s-fs cannot list: install micromamba to test with MinIO'
    server=(--s3s-fs "$cache/s3s-fs/bin/s3s-fs")
  fi
  need_model || skip 'loading a model in hw-tests: set FOREBAY_TEST_MODEL to a copy of distilgpt2'
  if is_debian_12 && can_get_kubernetes; then
    need_packages crun umoci jq mmdebstrap dpkg-dev
    need_kubernetes
  else
    skip 'the CSI plugin in hw-tests: it needs Debian 12, and micromamba or FOREBAY_TEST_KUBERNETES'
    unset FOREBAY_TEST_KUBERNETES
  fi
  release_build
  hw-tests/run --forebay "$target/release/forebay" "${server[@]}" "${hw_options[@]}"
}
