//! The proxy between a pretend guest and a pretend internet, on the real kernel. The tests play the node.
#![cfg(test)]

mod outside;
mod rules;
mod socks;
// Not all of it is needed here.
#[allow(dead_code)]
#[path = "../../../net/tests/network/stage.rs"]
mod stage;
mod world;
