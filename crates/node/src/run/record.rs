//! What the next server needs to take a run over.
//!
//! A record lives as long as its hypervisor, so it outlives upgrades and is a stored format. That format lists disks and
//! memory by position: the root, the drives, the volumes, and then the memory. Nothing outside this file knows the order.

use std::{
    io,
    path::{Path, PathBuf},
};

use aenv_block::ExportId;
use aenv_catalog::Snapshot;
use aenv_store::{
    Manifest, Outlast,
    manifest::{Guest, Host},
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::layers::LayerIds;
use crate::{
    error::{Error, Result},
    machine::{DiskExport, DiskName, Exports},
};

const VERSION: u32 = 1;

pub struct RunRecord {
    pub slot: u32,
    pub exports: Exports,
    pub origin: Snapshot,
    pub guest: Guest,
    /// The first release did not record it.
    pub booted_on: Option<Host>,
    pub modules: Uuid,
    pub layers: LayerIds,
    pub activity: Activity,
    pub spoiled: Option<String>,
}

/// What the server was doing to the run when it last wrote the record.
#[derive(Debug, Clone, PartialEq)]
pub enum Activity {
    None,
    /// The chains may have gained these layers since. Each counts if its file exists.
    Capturing(LayerIds),
    /// `origin` is the guest as it is now, and its hypervisor may be gone.
    Reloading,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    parts: StoredParts,
    origin_id: Uuid,
    origin: Manifest,
    guest: Guest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    booted_on: Option<Host>,
    modules: Uuid,
    chains: Vec<Vec<Uuid>>,
    /// One layer for each disk, and then two for the memory.
    coming: Vec<Uuid>,
    spoiled: Option<String>,
    is_reloading: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredParts {
    slot: u32,
    disks: Vec<ExportId>,
    modules: ExportId,
    memory: ExportId,
    sink: Option<ExportId>,
    paths: Vec<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    volume_disk: Option<ExportId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<ExportId>,
}

impl RunRecord {
    pub fn write(self, path: &Path) -> Result<()> {
        let json = serde_json::to_vec(&self.into_stored()).map_err(io::Error::from)?;
        Ok(aenv_store::replace_file(path, json, Outlast::Process)?)
    }

    /// The outer error is for a record that a newer release wrote, or that could be read later. The inner one says why
    /// there is no run to take over.
    pub fn read(path: &Path) -> Result<Result<Self, String>> {
        let json = match fs_err::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Err("the host restarted".to_owned())),
            json => json?,
        };
        let json: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
        if json["version"].as_u64() > Some(VERSION.into()) {
            return Err(Error::internal("a newer aenv has sandboxes running here; run its `aenv stop` first"));
        }
        let record = serde_json::from_value(json).ok().and_then(Self::from_stored);
        Ok(record.ok_or_else(|| "its record is damaged".to_owned()))
    }

    fn into_stored(self) -> Stored {
        let Exports { root, drives, modules, memory, sink, volume_disk, volumes } = self.exports;
        let (disks, paths) = [root].into_iter().chain(drives).map(|disk| (disk.id, disk.path)).unzip();
        let disk_chains = self.layers.disks.into_iter().map(|(_, layers)| layers);
        Stored {
            version: VERSION,
            parts: StoredParts { slot: self.slot, disks, modules, memory, sink, paths, volume_disk, volumes },
            origin_id: self.origin.id,
            origin: self.origin.manifest,
            guest: self.guest,
            booted_on: self.booted_on,
            modules: self.modules,
            chains: disk_chains.chain([self.layers.memory]).collect(),
            coming: match &self.activity {
                Activity::Capturing(coming) => coming.all().collect(),
                Activity::None | Activity::Reloading => Vec::new(),
            },
            spoiled: self.spoiled,
            is_reloading: self.activity == Activity::Reloading,
        }
    }

    fn from_stored(stored: Stored) -> Option<Self> {
        let StoredParts { slot, disks, modules, memory, sink, paths, volume_disk, volumes } = stored.parts;
        let mut disks = disks.into_iter().zip(paths).map(|(id, path)| DiskExport { id, path });
        let exports =
            Exports { root: disks.next()?, drives: disks.collect(), modules, memory, sink, volume_disk, volumes };
        let names: Vec<_> = DiskName::all_in(&stored.origin).map(|(name, _)| name).collect();
        let mut chains = stored.chains;
        let memory = chains.pop()?;
        if chains.len() != names.len() || names.len() != 1 + exports.drives.len() + exports.volumes.len() {
            return None;
        }
        let activity = if stored.is_reloading {
            Activity::Reloading
        } else if stored.coming.is_empty() {
            Activity::None
        } else {
            let (disks, memory) = stored.coming.split_at_checked(names.len())?;
            let disks = names.iter().zip(disks).map(|(name, layer)| (*name, vec![*layer])).collect();
            Activity::Capturing(LayerIds { disks, memory: memory.to_vec() })
        };
        Some(Self {
            slot,
            exports,
            origin: Snapshot { id: stored.origin_id, manifest: stored.origin },
            guest: stored.guest,
            booted_on: stored.booted_on,
            modules: stored.modules,
            layers: LayerIds { disks: names.into_iter().zip(chains).collect(), memory },
            activity,
            spoiled: stored.spoiled,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = include_str!("../../fixtures/run-1.json");

    fn read(text: &str) -> Result<Result<RunRecord, String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        RunRecord::read(file.path())
    }

    #[test]
    fn a_record_of_the_first_release_opens_whole() {
        let record = read(FIRST).unwrap().unwrap();
        assert_eq!(record.layers, LayerIds::of(&record.origin.manifest));
        let Activity::Capturing(coming) = &record.activity else { panic!("the fixture is of a capture") };
        assert_eq!(coming.disks, [(DiskName::Root, vec!["414cb6af-af08-425b-86cd-a612cf51cc5a".parse().unwrap()])]);
        assert_eq!(coming.memory.len(), 2);
        assert_eq!(serde_json::json!(record.into_stored()), FIRST.parse::<serde_json::Value>().unwrap());
    }

    #[test]
    fn a_newer_record_stops_the_server_and_a_damaged_one_only_its_sandbox() {
        assert!(read(r#"{"version": 2}"#).err().unwrap().message.contains("newer"));
        let mut short: serde_json::Value = FIRST.parse().unwrap();
        short["chains"].as_array_mut().unwrap().pop();
        for damaged in ["", "{}", &short.to_string()] {
            assert_eq!(read(damaged).unwrap().err().unwrap(), "its record is damaged");
        }
    }
}
