//! Images for benchmarks that need more than the one they are given: that one, with a further layer.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// A tar with no entries.
const EMPTY_TAR: [u8; 1024] = [0; 1024];

/// Whether an archive holds the layers of the image that it adds to.
#[derive(Clone, Copy)]
pub enum BaseLayers {
    Included,
    /// They are empty, so only a server that has converted them already can import it. That saves sending them.
    Omitted,
}

/// A layer that is being written.
pub struct Layer(tar::Builder<File>);

/// Makes bytes that compress about as well as programs do.
pub struct Filler(pub u64);

impl Filler {
    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut content = vec![0; length];
        for word in content.as_chunks_mut::<64>().0.iter_mut().flat_map(|line| line[..32].as_chunks_mut().0) {
            self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            *word = self.0.rotate_left(32).to_le_bytes();
        }
        content
    }
}

/// Writes the `docker save` archive `base` to `directory` with one more layer, which makes it `times` as large.
pub fn enlarged(base: &Path, times: u64, directory: &Path) -> Result<PathBuf> {
    let mut layer = Layer::new(directory)?;
    let mut filler = Filler(1);
    for number in 0..(fs_err::metadata(base)?.len() * (times - 1)) >> 20 {
        layer.add(&format!("opt/filler/{number}"), &filler.bytes(1 << 20))?;
    }
    let path = directory.join("enlarged.tar");
    layer.write_image(base, BaseLayers::Included, &path)?;
    Ok(path)
}

impl Layer {
    /// It is kept in a nameless file in `directory`.
    pub fn new(directory: &Path) -> Result<Self> {
        Ok(Self(tar::Builder::new(tempfile::tempfile_in(directory)?)))
    }

    pub fn add(&mut self, name: &str, content: &[u8]) -> Result<()> {
        Ok(append(&mut self.0, name, content.len() as u64, content)?)
    }

    /// Writes a `docker save` archive to `path`, of the image in the archive `base` with this layer on top.
    pub fn write_image(self, base: &Path, base_layers: BaseLayers, path: &Path) -> Result<()> {
        let not_saved = || format!("{} is not from `docker save`", base.display());
        let manifest = read_json(base, "manifest.json")?;
        let mut config = read_json(base, manifest[0]["Config"].as_str().with_context(not_saved)?)?;
        let mut names: Vec<String> = serde_json::from_value(manifest[0]["Layers"].clone()).with_context(not_saved)?;

        let mut image = tar::Builder::new(fs_err::File::create(path)?);
        match base_layers {
            BaseLayers::Included => {
                for entry in tar::Archive::new(fs_err::File::open(base)?).entries()? {
                    let entry = entry?;
                    if entry.path()?.extension().is_none_or(|extension| extension != "json") {
                        image.append(&entry.header().clone(), entry)?;
                    }
                }
            }
            BaseLayers::Omitted => {
                for name in &names {
                    append(&mut image, name, EMPTY_TAR.len() as u64, EMPTY_TAR.as_slice())?;
                }
            }
        }

        let mut layer = self.0.into_inner()?;
        let diff_ids = config.pointer_mut("/rootfs/diff_ids").and_then(Value::as_array_mut);
        diff_ids.with_context(not_saved)?.push(json!(digest(&mut layer)?));
        // The history would lack an entry for the new layer.
        config.as_object_mut().with_context(not_saved)?.remove("history");
        names.push("added.tar".to_owned());
        append(&mut image, "added.tar", layer.metadata()?.len(), layer)?;

        let manifest = json!([{"Config": "added.json", "Layers": names}]);
        for (name, json) in [("added.json", config.to_string()), ("manifest.json", manifest.to_string())] {
            append(&mut image, name, json.len() as u64, json.as_bytes())?;
        }
        Ok(image.into_inner()?.flush()?)
    }
}

fn read_json(archive_path: &Path, name: &str) -> Result<Value> {
    let mut archive = tar::Archive::new(fs_err::File::open(archive_path)?);
    let is_named = |entry: &tar::Entry<_>| entry.path().is_ok_and(|path| path.ends_with(name));
    let entry = archive.entries_with_seek()?.flatten().find(is_named);
    Ok(serde_json::from_reader(entry.with_context(|| format!("{} lacks {name}", archive_path.display()))?)?)
}

/// Hashes all of a file, and leaves it at its start.
fn digest(file: &mut File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    file.rewind()?;
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    file.rewind()?;
    Ok(format!("sha256:{}", hex::encode(hasher.finalize())))
}

pub fn append(archive: &mut tar::Builder<impl Write>, name: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    archive.append_data(&mut header, name, content)
}
