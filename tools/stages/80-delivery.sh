# shellcheck shell=bash disable=SC2154
# builds the Debian package and the image, and boots, reads from and upgrades both

stage_delivery() {
  need_packages qemu-system-x86 ovmf busybox-static cpio kmod xz-utils zstd openssh-client socat \
    dpkg-dev mmdebstrap genimage mtools dosfstools e2fsprogs sudo
  need_python
  if ! is_debian_12 || ! need_kernels 6.1; then
    skip 'the package and the image: the binary must be built on Debian 12'
  elif ! can_get_minio; then
    skip 'the package and the image: install micromamba or set FOREBAY_TEST_MINIO'
  else
    need_minio
    release_build
    hw-tests/delivery/run --forebay "$target/release/forebay" --minio "$FOREBAY_TEST_MINIO"
  fi
}
