//! OCI images, and their conversion to ext4.
//!
//! An [`Image`] comes from an archive, or from a registry, where a [`Resolver`] finds it with the fewest pulls.
//! A [`SearchList`] says in which registries a short name is sought.
//! [`format_disk`] makes an empty filesystem in a disk file, and [`Image::apply_layer`] applies one layer to it by
//! streaming the blob into a child process, which runs [`run_converter`]. A [`Conversion`] does the same while it downloads
//! the next layers. An overlaybd image needs no conversion ([`Image::overlaybd_layers`]), and [`push`] publishes one.

mod allowed;
mod apply;
mod archive;
mod converter;
mod decompress;
mod digest;
mod download;
mod error;
mod format;
mod image;
mod manifest;
mod mirror;
mod name;
mod overlaybd;
mod prefix;
mod push;
mod referrers;
mod registry;
mod resolver;
mod search;
mod source;
mod spool;
// Public only for `fuzz/`.
#[doc(hidden)]
pub mod tarball;

pub use allowed::AllowedRegistries;
pub use apply::Conversion;
pub use converter::run_converter;
pub use decompress::decompress_archive;
pub use error::{Error, ErrorKind};
pub use format::{format_disk, format_volume};
pub use image::{Image, LayerDescriptor};
pub use mirror::{Mirror, is_registry, mirrored};
pub use name::{has_registry, have_same_registry, registry_of};
pub use overlaybd::OverlaybdLayer;
pub use prefix::Prefix;
pub use push::{PushLayer, push, push_configured, push_with};
pub use resolver::{Freshness, Records, Resolver};
pub use search::SearchList;
pub use spool::Spool;

/// The size of every image's filesystem.
pub const DISK_SIZE: u64 = 64 << 30;

/// Changes whenever the same layers would give a different filesystem, so that stored conversions are not reused.
pub const CONVERTER_VERSION: u32 = 1;

const BLOCK_SIZE: usize = 4096;
const INODE_COUNT: u64 = 4 << 20;
