# shellcheck shell=bash disable=SC2154
# a short run of bench/compare, bench/scale, bench/nfs and bench/train, with no peer

stage_compare() {
  need_packages python3 fio
  if (($(nproc) < 2)); then
    skip 'bench/compare needs two CPUs'
    return
  fi
  release_build
  bench/compare --forebay "$target/release/forebay" --cases drives,ram --size 64MiB \
    --rounds 1 --seconds 1
  bench/scale --forebay "$target/release/forebay" --files 2000 --rounds 1 --seconds 1
  bench/nfs --forebay "$target/release/forebay" --read-mib 32 --write-mib 32 --rounds 1 --seconds 0.3
  bench/train --forebay "$target/release/forebay" --files 48 --model-mib 8 --readers 4 --rounds 1
}
