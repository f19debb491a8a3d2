//! The rules for mounts that need no catalog.

use std::path::Path;

use aenv_api::{
    control::VOLUME_WINDOWS,
    volume::{VolumeMount, check_mount_path},
};
use aenv_catalog::{Mount, Sandbox as Record};
use aenv_store::manifest::MountedVolume;

use crate::error::{Error, Result};

/// Says what is wrong with the path of an entry of `volumeMounts`, given those before it.
pub(super) fn check_path(entry: &VolumeMount, earlier: &[VolumeMount]) -> Result<(), String> {
    let path = &entry.path;
    check_mount_path(path)?;
    match earlier.iter().map(|other| &other.path).find(|other| is_within(path, other) || is_within(other, path)) {
        Some(other) if other == path => Err(format!("{path:?} is given twice; give each mount a path of its own")),
        Some(other) => Err(format!("{path:?} and {other:?} lie one inside the other; mount them side by side")),
        None => Ok(()),
    }
}

/// Leaves a fork's child with copies, so that its parent stays the one writer. Mounts that cannot be read fail its start.
pub fn give_up_writing(child: &mut Record) {
    let Ok(mut mounts) = child.mounts() else { return };
    for mount in mounts.iter_mut().filter(|mount| !mount.read_only) {
        mount.source = None;
    }
    child.set_mounts(&mounts);
}

/// The volumes of a guest that starts from a snapshot which has `saved`, and mounts `added` over them.
///
/// The memory of a snapshot may hold open files of a volume that is covered, so only a guest that boots is rid of it.
pub(super) fn stack(
    mut saved: Vec<MountedVolume>,
    added: Vec<MountedVolume>,
    boots: bool,
) -> Result<Vec<MountedVolume>> {
    for path in added.iter().flat_map(|volume| &volume.paths) {
        let mut visible = (0..saved.len()).flat_map(|window| visible_paths(&saved, window));
        if let Some(outer) = visible.find(|outer| outer != path && is_within(path, outer)) {
            return Err(Error::invalid(format!(
                "the snapshot has a volume at {outer:?}, and {path:?} lies inside it; mount them side by side"
            )));
        }
    }
    saved.extend(added);
    if boots {
        let shown: Vec<_> = (0..saved.len()).map(|window| visible_paths(&saved, window)).collect();
        let shown = saved.into_iter().zip(shown).filter(|(_, paths)| !paths.is_empty());
        saved = shown.map(|(volume, paths)| MountedVolume { paths, ..volume }).collect();
    }
    if saved.len() > VOLUME_WINDOWS {
        return Err(Error::invalid(format!(
            "with those in its snapshot it would have {} volumes, and a guest has room for {VOLUME_WINDOWS}; start it \
             from a snapshot without memory, which leaves out the ones that are covered",
            saved.len()
        )));
    }
    Ok(saved)
}

/// The record's mounts for a guest that has `volumes`. Those that are not among `linked` are copies.
pub(super) fn describe(volumes: &[MountedVolume], linked: &[Mount]) -> Vec<Mount> {
    let describe = |(window, volume): (usize, &MountedVolume)| {
        let copy = || Mount {
            id: volume.mount_id.clone(),
            name: volume.name.clone(),
            paths: visible_paths(volumes, window),
            read_only: volume.read_only,
            source: None,
        };
        linked.iter().find(|mount| mount.id == volume.mount_id).cloned().unwrap_or_else(copy)
    };
    volumes.iter().enumerate().map(describe).filter(|mount| !mount.paths.is_empty()).collect()
}

/// Those paths of the volume in `window` that no later one covers.
fn visible_paths(volumes: &[MountedVolume], window: usize) -> Vec<String> {
    let later = || volumes[window + 1..].iter().flat_map(|volume| &volume.paths);
    volumes[window].paths.iter().filter(|path| !later().any(|cover| is_within(path, cover))).cloned().collect()
}

fn is_within(path: &str, directory: &str) -> bool {
    Path::new(path).starts_with(directory)
}

#[cfg(test)]
mod tests {
    use aenv_store::manifest::Disk;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn volume(id: &str, path: &str) -> MountedVolume {
        MountedVolume {
            mount_id: id.to_owned(),
            name: id.to_owned(),
            disk: Disk { size: 1 << 30, room: None, layers: Vec::new(), image_layers: 0 },
            paths: vec![path.to_owned()],
            read_only: false,
        }
    }

    #[test]
    fn a_covered_volume_keeps_its_window_until_the_guest_boots() {
        let stacked = |boots| stack(vec![volume("old", "/data")], vec![volume("new", "/data")], boots).unwrap();
        assert_eq!(stacked(false), [volume("old", "/data"), volume("new", "/data")]);
        assert_eq!(stacked(true), [volume("new", "/data")]);
        assert_eq!(Vec::from_iter(describe(&stacked(false), &[]).into_iter().map(|mount| mount.id)), ["new"]);
        assert!(stack(vec![volume("old", "/data")], vec![volume("new", "/data/inner")], false).is_err());
        assert!(stack(vec![volume("old", "/data")], vec![volume("new", "/database")], false).is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Each step starts a sandbox from the last one's snapshot, with one more mount.
        #[test]
        fn memory_keeps_its_windows_and_no_two_mounts_overlap(
            steps in prop::collection::vec(("(/[ab]){1,3}", prop::bool::weighted(0.1)), 1..40),
        ) {
            let mut saved = Vec::new();
            for (index, (path, boots)) in steps.into_iter().enumerate() {
                let added = volume(&index.to_string(), &path);
                let Ok(stacked) = stack(saved.clone(), vec![added.clone()], boots) else { continue };
                prop_assert!(stacked.len() <= VOLUME_WINDOWS);
                prop_assert!(boots || stacked.starts_with(&saved));
                prop_assert_eq!(stacked.last(), Some(&added));
                let entries: Vec<_> = describe(&stacked, &[]).iter().flat_map(Mount::describe).collect();
                for (index, entry) in entries.iter().enumerate() {
                    prop_assert_eq!(check_path(entry, &entries[..index]), Ok(()));
                }
                saved = stacked;
            }
        }
    }
}
