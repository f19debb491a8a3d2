//! Images for benchmarks that need more than the one they are given.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// Writes the `docker save` archive `base` to `directory` with one more layer, which makes it `times` as large.
pub fn enlarged(base: &Path, times: u64, directory: &Path) -> Result<PathBuf> {
    let json_in_base = |name: &str| -> Result<Value> {
        let mut archive = tar::Archive::new(fs_err::File::open(base)?);
        let is_named = |entry: &tar::Entry<_>| entry.path().is_ok_and(|path| path.ends_with(name));
        let entry = archive.entries_with_seek()?.flatten().find(is_named);
        Ok(serde_json::from_reader(entry.with_context(|| format!("{} lacks {name}", base.display()))?)?)
    };
    let mut manifest = json_in_base("manifest.json")?;
    let mut config = json_in_base(manifest[0]["Config"].as_str().context("the image is not from `docker save`")?)?;

    // Files that compress about as well as programs do.
    let (mut layer, mut content, mut state) =
        (tar::Builder::new(tempfile::tempfile_in(directory)?), vec![0; 1 << 20], 1_u64);
    for number in 0..(fs_err::metadata(base)?.len() * (times - 1)) >> 20 {
        for word in content.as_chunks_mut::<64>().0.iter_mut().flat_map(|line| line[..32].as_chunks_mut().0) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            *word = state.rotate_left(32).to_le_bytes();
        }
        append(&mut layer, &format!("opt/filler/{number}"), content.len() as u64, content.as_slice())?;
    }
    let (mut layer, mut digest) = (layer.into_inner()?, Sha256::new());
    io::Seek::rewind(&mut layer)?;
    while let length @ 1.. = layer.read(&mut content)? {
        digest.update(&content[..length]);
    }
    io::Seek::rewind(&mut layer)?;
    let push =
        |list: &mut Value, item: String| list.as_array_mut().map(|list| list.push(json!(item))).context("not a list");
    push(&mut config["rootfs"]["diff_ids"], format!("sha256:{}", hex::encode(digest.finalize())))?;
    config.as_object_mut().map(|config| config.remove("history"));
    push(&mut manifest[0]["Layers"], "filler.tar".to_owned())?;
    manifest[0]["Config"] = json!("enlarged.json");

    let path = directory.join("enlarged.tar");
    let mut image = tar::Builder::new(fs_err::File::create(&path)?);
    for entry in tar::Archive::new(fs_err::File::open(base)?).entries()? {
        let entry = entry?;
        if entry.path()?.extension().is_none_or(|extension| extension != "json") {
            image.append(&entry.header().clone(), entry)?;
        }
    }
    append(&mut image, "filler.tar", layer.metadata()?.len(), layer)?;
    for (name, json) in [("enlarged.json", config.to_string()), ("manifest.json", manifest.to_string())] {
        append(&mut image, name, json.len() as u64, json.as_bytes())?;
    }
    image.into_inner()?.flush()?;
    Ok(path)
}

fn append(archive: &mut tar::Builder<impl Write>, name: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    archive.append_data(&mut header, name, content)
}
