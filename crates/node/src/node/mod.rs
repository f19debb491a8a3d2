//! [`Node`]: all that other crates call. It holds the owners of the layers below, and passes each call to one of them.

mod catalog;
mod checkpoints;
mod cluster;
mod detail;
mod host;
mod making;
mod open;
mod parts;
mod sandboxes;
mod services;
mod statistics;
mod storage;
mod teams;
mod templates;
mod volumes;

pub use self::{
    parts::Node,
    sandboxes::{Create, CreateOptions},
};
