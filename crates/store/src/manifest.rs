//! What a snapshot consists of. This is a stored format: fields are only ever added, with defaults.

use aenv_api::{
    control::{self, ProcessDefaults},
    image::ImageConfig,
    service::Workload,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The newest format that this release reads, and the one it writes.
pub const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub cpus: u32,
    pub memory_mib: u32,
    /// The root filesystem.
    pub disk: Disk,
    pub drives: Vec<Drive>,
    /// Added to the kernel's command line whenever it boots.
    pub boot_arguments: String,
    /// Absent if the snapshot holds the disk only, and so starts by booting.
    pub memory: Option<Memory>,
    /// Also holds the [`Extension`]. [`Self::process_defaults`] leaves that out.
    pub defaults: ProcessDefaults,
    /// The image that it descends from, pinned by digest.
    pub image: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub startup: Option<Startup>,
}

/// The variable among a manifest's defaults that holds its [`Extension`], as JSON.
pub const EXTENSION_VARIABLE: &str = "aenv.extension";

/// Firecracker has interrupt lines for 13 disks beyond the root and the modules, and the one for volumes comes last.
const MOST_DRIVES_BESIDE_VOLUMES: usize = 12;

/// What has been added to [`Manifest`] since the first release.
///
/// It is kept in a variable, and not in a field, for two reasons. Programs build manifests field by field, and a new one
/// would break them. And a node of the first release drops unknown fields when it saves a sandbox, but keeps variables.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Extension {
    /// Without its variables, which are among the defaults. Absent if the first release made the template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_config: Option<ImageConfig>,
    /// The entrypoint or the Compose project that is started whenever the guest boots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<Workload>,
    /// The seconds that it has to become ready, if not the usual.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_timeout: Option<u64>,
    /// The snapshot has memory, and the workload has yet to be started in it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_workload_pending: bool,
    /// Its sandbox was put back to it while paused, and so has had a later state, which its agent must be told of.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_rolled_back: bool,
    /// Its maker chose not to run the entrypoint, so the server's default does not apply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skips_entrypoint: bool,
    /// In the order of their windows. A later one may cover an earlier one's path.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounted_volumes: Vec<MountedVolume>,
    /// The `customExtensionParams` of the sandbox that it was taken of, which a sandbox started from it inherits.
    #[serde(skip_serializing_if = "serde_json::Map::is_empty")]
    pub custom_extension_params: serde_json::Map<String, serde_json::Value>,
}

/// A volume as one guest has it. The guest's memory holds a part of its filesystem, so the two are saved together.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MountedVolume {
    /// Given when it was mounted. A sandbox whose record lacks this ID has the disk as a copy of its own.
    pub mount_id: String,
    /// The volume's.
    pub name: String,
    /// Its `room` is the most that it may hold in all.
    pub disk: Disk,
    pub paths: Vec<String>,
    pub read_only: bool,
}

impl Extension {
    pub fn is_project(&self) -> bool {
        self.workload.iter().flat_map(|workload| &workload.services).any(|service| service.container.is_some())
    }
}

/// What a template runs after booting, and how it is known to be ready.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Startup {
    pub command: Option<String>,
    pub ready_command: Option<String>,
    pub probe: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub size: u64,
    /// How many bytes a guest may add to it after booting, if that is less than its size allows.
    pub room: Option<u64>,
    /// Bottom first.
    pub layers: Vec<BlobRef>,
    /// How many of the bottom layers came from an image. Other images share them, so they are never merged.
    pub image_layers: usize,
}

/// A further disk, and where the guest mounts it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drive {
    pub disk: Disk,
    pub mount_path: String,
    pub sub_path: Option<String>,
    pub read_only: bool,
}

/// The state of a running machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Bottom first.
    pub layers: Vec<BlobRef>,
    /// How many of the bottom layers are a template's, or a base's, and so are never merged. The last of them holds the
    /// pages that a start touches, and is fetched whole.
    pub template_layers: usize,
    /// The hypervisor's own record of CPUs and devices.
    pub devices: BlobRef,
    /// The drive of kernel modules that the guest has mounted.
    pub modules: BlobRef,
    /// The ranges of memory that the guest touches on waking: pairs of little-endian `u64`, start and end.
    pub wake_trace: Option<BlobRef>,
    pub guest: Guest,
    pub host: Host,
}

/// The software inside a snapshot's memory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    pub kernel: String,
    /// The release of aenv that the agent came from.
    pub agent: String,
    /// The version of the control protocol that the agent speaks.
    pub protocol: u32,
}

/// Where a snapshot's memory was saved, which limits where it can be restored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub engine: String,
    pub engine_version: String,
    pub kernel: String,
    pub cpu_vendor: String,
    /// The instruction set extensions that the guest may be using.
    pub cpu_features: Vec<String>,
    /// Whether its KVM was PVM, whose guests run on no other.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pvm: bool,
}

impl Host {
    /// Says why memory saved on `origin` cannot be restored on this host, if it cannot.
    ///
    /// Whether one version of a hypervisor loads another's state is left for it to say.
    pub fn obstacle(&self, origin: &Self) -> Option<String> {
        if origin.engine != self.engine {
            return Some(format!("it was saved by the {} engine, and this server uses {}", origin.engine, self.engine));
        }
        if origin.is_pvm != self.is_pvm {
            let [theirs, ours] = [origin, self].map(|host| if host.is_pvm { "PVM" } else { "KVM" });
            return Some(format!("it was saved on {theirs}, and this host has {ours}"));
        }
        if origin.cpu_vendor != self.cpu_vendor {
            return Some(format!(
                "it was saved on a CPU from {}, and this one is from {}",
                origin.cpu_vendor, self.cpu_vendor
            ));
        }
        let missing = origin.cpu_features.iter().filter(|feature| !self.cpu_features.contains(feature));
        let missing = missing.map(String::as_str).collect::<Vec<_>>().join(", ");
        (!missing.is_empty()).then(|| format!("it was saved on a CPU with {missing}, which this one lacks"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlobRef {
    pub id: Uuid,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the snapshot has format {0}, and this aenv reads up to {VERSION}; upgrade aenv to use it")]
    Newer(u32),
    #[error("the snapshot's manifest is damaged ({0}); delete it, or restore the catalog from a backup")]
    Damaged(#[from] serde_json::Error),
}

impl Manifest {
    pub fn parse(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_str::<Versioned>(text)?.version {
            ..=VERSION => Ok(serde_json::from_str(text)?),
            newer => Err(Error::Newer(newer)),
        }
    }

    /// What the guest's commands get.
    pub fn process_defaults(&self) -> ProcessDefaults {
        let mut defaults = self.defaults.clone();
        defaults.env.remove(EXTENSION_VARIABLE);
        defaults
    }

    /// A variable that holds anything else is one that a user of the first release happened to set.
    pub fn extension(&self) -> Extension {
        let json = self.defaults.env.get(EXTENSION_VARIABLE);
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn set_extension(&mut self, extension: &Extension) {
        self.defaults.env.remove(EXTENSION_VARIABLE);
        if *extension != Extension::default() {
            self.defaults.env.insert(EXTENSION_VARIABLE.to_owned(), serde_json::json!(extension).to_string());
        }
    }

    /// Those of the [`Extension`]. Most snapshots have none, and are spared the parsing.
    pub fn volumes(&self) -> Vec<MountedVolume> {
        let json = self.defaults.env.get(EXTENSION_VARIABLE);
        let may_have_some = json.is_some_and(|json| json.contains("mounted_volumes"));
        if may_have_some { self.extension().mounted_volumes } else { Vec::new() }
    }

    pub fn set_volumes(&mut self, volumes: Vec<MountedVolume>) {
        self.set_extension(&Extension { mounted_volumes: volumes, ..self.extension() });
    }

    /// Whether its guest has the device that volumes need, or gets it when it boots.
    pub fn has_volume_disk(&self) -> bool {
        let knows_volumes = self.memory.as_ref().is_none_or(|memory| memory.guest.protocol >= control::WITH_VOLUMES);
        knows_volumes && self.drives.len() <= MOST_DRIVES_BESIDE_VOLUMES
    }

    /// The root disk, then those of the drives.
    pub fn disks(&self) -> impl Iterator<Item = &Disk> {
        std::iter::once(&self.disk).chain(self.drives.iter().map(|drive| &drive.disk))
    }

    pub fn disks_mut(&mut self) -> impl Iterator<Item = &mut Disk> {
        std::iter::once(&mut self.disk).chain(self.drives.iter_mut().map(|drive| &mut drive.disk))
    }

    /// Every blob that the snapshot needs.
    pub fn blobs(&self) -> impl Iterator<Item = Uuid> {
        let memory = self.memory.iter().flat_map(|memory| {
            memory.layers.iter().chain([&memory.devices, &memory.modules]).chain(&memory.wake_trace)
        });
        let volumes = self.volumes().into_iter().flat_map(|volume| volume.disk.layers);
        self.disks().flat_map(|disk| &disk.layers).chain(memory).copied().chain(volumes).map(|blob| blob.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = include_str!("../fixtures/manifest-1.json");

    #[test]
    fn the_first_format_opens_whole() {
        let manifest = Manifest::parse(FIRST).unwrap();
        assert_eq!(manifest.blobs().map(|id| id.as_u128()).collect::<Vec<_>>(), [1, 2, 7, 3, 4, 5, 6]);
        assert_eq!(serde_json::to_value(&manifest).unwrap(), FIRST.parse::<serde_json::Value>().unwrap());
    }

    #[test]
    fn an_extension_is_stored_and_reaches_no_command() {
        let first = Manifest::parse(FIRST).unwrap();
        let extension = Extension { workload: Some(Workload::default()), ..Extension::default() };
        let mut manifest = first.clone();
        manifest.set_extension(&extension);
        let mut manifest = Manifest::parse(&serde_json::to_string(&manifest).unwrap()).unwrap();
        assert_eq!((manifest.extension(), manifest.process_defaults()), (extension, first.defaults.clone()));
        manifest.set_extension(&first.extension());
        assert_eq!(manifest, first);
    }

    #[test]
    fn the_layers_of_volumes_are_among_the_blobs() {
        let mut manifest = Manifest::parse(FIRST).unwrap();
        assert!(!manifest.has_volume_disk());
        let disk =
            Disk { size: 1 << 30, room: None, layers: vec![BlobRef { id: Uuid::from_u128(9) }], image_layers: 0 };
        let volume = MountedVolume {
            mount_id: "a".to_owned(),
            name: "b".to_owned(),
            disk,
            paths: vec!["/a".to_owned()],
            read_only: false,
        };
        manifest.set_volumes(vec![volume.clone()]);
        let manifest = Manifest::parse(&serde_json::to_string(&manifest).unwrap()).unwrap();
        assert_eq!(manifest.volumes(), [volume]);
        assert_eq!(manifest.blobs().map(|id| id.as_u128()).collect::<Vec<_>>(), [1, 2, 7, 3, 4, 5, 6, 9]);
    }

    #[test]
    fn a_newer_format_is_refused_whatever_its_shape() {
        assert!(matches!(Manifest::parse(r#"{"version": 99, "disk": 3}"#), Err(Error::Newer(99))));
    }
}
