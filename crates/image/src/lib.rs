//! OCI images, and their conversion to ext4.
//!
//! An [`Image`] comes from a registry or an archive. [`format_disk`] makes an empty filesystem in a disk file, and
//! [`Image::apply_layer`] applies one layer to it by streaming the blob into a child process, which runs
//! [`run_converter`]. An overlaybd image needs no conversion ([`Image::overlaybd_layers`]), and [`push`] publishes one.

mod allowed;
mod apply;
mod archive;
mod converter;
mod digest;
mod error;
mod format;
mod image;
mod manifest;
mod overlaybd;
mod push;
mod registry;
mod source;
// Public only for `fuzz/`.
#[doc(hidden)]
pub mod tarball;

pub use allowed::{AllowedRegistries, mirrored};
pub use converter::run_converter;
pub use error::{Error, ErrorKind};
pub use format::format_disk;
pub use image::{Image, LayerDescriptor};
pub use overlaybd::OverlaybdLayer;
pub use push::{PushLayer, push};

/// The size of every image's filesystem.
pub const DISK_SIZE: u64 = 64 << 30;

/// Changes whenever the same layers would give a different filesystem, so that stored conversions are not reused.
pub const CONVERTER_VERSION: u32 = 1;

const BLOCK_SIZE: usize = 4096;
const INODE_COUNT: u64 = 4 << 20;
