//! Tests that cross modules or drive the `forebay` binary.

#![allow(clippy::unwrap_used)]

mod access;
mod allocations;
mod caching;
mod catalog;
mod cli;
mod cluster;
mod config;
mod csi;
mod dashboard;
mod dataset;
mod delivery;
mod demo;
mod doctor;
mod embedded;
mod fabric;
mod fuzz;
mod initiator;
mod layers;
mod live;
mod metrics;
#[allow(dead_code, reason = "each test uses a part of it")]
mod mock_s3;
mod mount;
mod nfs;
mod origin;
mod pack;
mod process;
mod resources;
mod served;
mod servers;
mod shards;
mod shares;
mod train;
