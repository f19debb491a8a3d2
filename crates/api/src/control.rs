//! What the host tells the agent. Old agents live on in snapshots, so changes here only ever add.
//!
//! Each call is a `POST` to the agent's port with a JSON body and [`HEADER`]. The agent accepts it only from the
//! gateway's address, and the proxy strips the header, so neither clients nor guest programs can make one.

use std::{collections::BTreeMap, num::NonZeroU64};

use serde::{Deserialize, Serialize};

/// The protocol's version, which is also the value of [`HEADER`].
pub const VERSION: u32 = 2;
/// The version from which a guest boots with the [disk for volumes](VOLUME_DISK_SIZE), if it has room for a device.
pub const WITH_VOLUMES: u32 = 2;
pub const HEADER: &str = "aenv-control";

/// Takes [`InitRequest`]. Sent after every boot and restore, before any client's request. A guest reads its root
/// disk only from the first one on. The reply is [`InitReply`], or has no body if there is nothing to say.
pub const INIT_PATH: &str = "/aenv/init";
/// Takes [`Clock`]. Corrects the time when [`Init`] was slow to arrive.
pub const CLOCK_PATH: &str = "/aenv/clock";
/// Writes the cached data of the root filesystem and of writable drives to their disks.
pub const SYNC_PATH: &str = "/aenv/sync";
/// Syncs the same filesystems and holds further writes until [`THAW_PATH`] or [`INIT_PATH`].
pub const FREEZE_PATH: &str = "/aenv/freeze";
/// Writes and frees the cached files that commands have not used again, so that their memory goes back to the host.
pub const TRIM_PATH: &str = "/aenv/trim";
/// Ends a freeze, if there is one.
pub const THAW_PATH: &str = "/aenv/thaw";
/// Like [`FREEZE_PATH`], for the writable volumes alone.
pub const FREEZE_VOLUMES_PATH: &str = "/aenv/freeze-volumes";
/// Followed by a [`Volume::id`], a slash and the last part of one of the [content routes](crate::volume). These take the
/// method, query and body of that route, and give its reply.
pub const VOLUME_CONTENT_PATH: &str = "/aenv/volumes/";

/// The distance from the start of one volume to that of the next on the disk that holds them all, and so the size of the
/// largest.
pub const VOLUME_STRIDE: NonZeroU64 = NonZeroU64::new(1 << 40).unwrap();
/// How many volumes that disk holds.
pub const VOLUME_WINDOWS: usize = 15;
/// The guest knows that disk by its size. No filesystem ends half a KiB into a block, so no other disk has it.
pub const VOLUME_DISK_SIZE: u64 = VOLUME_WINDOWS as u64 * VOLUME_STRIDE.get() + 512;

/// Gives a guest its identity. The agent also drops every other connection from the host, since their far ends are
/// gone.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Init {
    pub clock: Clock,
    /// Random bytes from which the kernel's generator is reseeded.
    pub entropy: [u8; 32],
    pub sandbox_id: String,
    pub template_id: String,
    /// Replaces the previous token. `None` while a template is made, which leaves the agent open to the host.
    pub access_token: Option<String>,
    pub defaults: ProcessDefaults,
    pub mtu: u32,
    /// Whether the host reaches listeners that are bound only to the guest's loopback.
    #[serde(default = "yes")]
    pub expose_localhost: bool,
    /// Needed only after a boot. Those that are mounted already stay as they are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drives: Vec<Drive>,
    /// How many bytes may be added to the root filesystem. Only the first call that has it counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub room: Option<u64>,
}

/// [`Init`], and what has been added to its call since the first release. Older agents ignore the additions.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InitRequest {
    #[serde(flatten)]
    pub init: Init,
    /// Whether the sandbox has gone back to an earlier state, so that its clients may know more than its guest does.
    #[serde(default)]
    pub rolled_back: bool,
    /// Present in a guest that builds a Dockerfile. Its disk is then not its root, and gets none of the guest's own files.
    /// The number says how many of the drives are mounted inside that disk. The others are for the steps' mounts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_drives: Option<u32>,
    /// In the order of their windows. Those that are mounted already stay as they are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
}

impl InitRequest {
    pub fn new(init: Init) -> Self {
        Self { init, rolled_back: false, build_drives: None, volumes: Vec::new() }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct InitReply {
    pub page_records: Option<PageRecords>,
}

impl InitReply {
    pub fn new(page_records: Option<PageRecords>) -> Self {
        Self { page_records }
    }
}

/// The physical address at which a guest's memory goes on after the gap for its devices.
pub const HIGH_MEMORY: u64 = 4 << 30;

/// Where a guest's kernel keeps its record of each page, `struct page`. It holds for as long as that kernel runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageRecords {
    /// The memory from physical address 0 on.
    pub low_bytes: u64,
    /// The memory from [`HIGH_MEMORY`] on.
    pub high_bytes: u64,
    /// The physical address of the kernel's top page table.
    pub top_table: u64,
    pub has_five_levels: bool,
    /// The virtual address of the array of records, `vmemmap`.
    pub address: u64,
    pub record_size: u16,
    /// Of 32 bits that are `free_type` in the first record of a free block.
    pub type_offset: u16,
    /// Of 64 bits in that record, which give the block's length in pages as a power of two.
    pub order_offset: u16,
    /// Of the 32 bits that count the page's users.
    pub references_offset: u16,
    /// Of the pointer from a later page of a compound page to its first.
    pub head_offset: u16,
    pub free_type: u32,
}

fn yes() -> bool {
    true
}

/// An extra disk with an ext4 filesystem. A writable one is grown to the size of its disk.
///
/// The guest knows its disks by order alone, so the host must attach the root, the modules, the drives by `index`, and
/// then the network device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drive {
    /// 0 for the first disk after the modules.
    pub index: u32,
    /// Made if it is missing.
    pub mount_path: String,
    pub read_only: bool,
    /// The directory of the drive that appears at `mount_path`, instead of its top.
    pub sub_path: Option<String>,
    /// How many bytes may be added to it.
    pub room: Option<u64>,
}

/// An ext4 filesystem in one window of the disk for volumes. A writable one is grown to its `size`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// Unique to this mount.
    pub id: String,
    pub size: u64,
    /// How many bytes it may hold, if that is less than its size allows.
    pub capacity: Option<u64>,
    /// Each is made if it is missing.
    pub paths: Vec<String>,
    pub read_only: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Clock {
    pub unix_nanos: u64,
}

/// What a command gets unless its request says otherwise.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessDefaults {
    pub env: BTreeMap<String, String>,
    /// In Docker's forms: `name`, `uid`, `name:group`, `uid:gid`. Root when absent.
    pub user: Option<String>,
    /// Created if the image lacks it. The user's home when absent.
    pub workdir: Option<String>,
}
