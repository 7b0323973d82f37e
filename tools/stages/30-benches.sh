# shellcheck shell=bash disable=SC2154
# a short run of each Rust benchmark, as a test

stage_benches() {
  cargo test --locked --all-features --bench '*'
}
