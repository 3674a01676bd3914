//! End-to-end tests: the real binary, real containers and real kubectl. `harness` says how to write one.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod harness;

mod api;
mod api_extensions;
mod cli;
mod controllers;
mod ingress;
mod join;
mod measure;
mod node;
mod pod_network;
mod replicated;
mod services;
mod story;
mod why;
mod workloads;
