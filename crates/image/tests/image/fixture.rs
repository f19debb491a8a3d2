//! Builds layers and OCI layouts.

use std::io::Write;
use std::path::{Path, PathBuf};

use aenv_image::Image;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::TempDir;

use crate::shell;

pub const MTIME: u64 = 1_500_000_000;
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// A tar, written without the checks that would refuse odd names.
#[derive(Default, Clone)]
pub struct Layer(pub Vec<u8>);

impl Layer {
    pub fn entry(mut self, kind: EntryType, path: impl AsRef<[u8]>, data: &[u8], edit: impl Fn(&mut Header)) -> Self {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.as_ref().len()].copy_from_slice(path.as_ref());
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_size(data.len() as u64);
        header.set_mtime(MTIME);
        edit(&mut header);
        header.set_cksum();
        self.0.extend(header.as_bytes().iter().chain(data));
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn file(self, path: impl AsRef<[u8]>, text: &str) -> Self {
        self.entry(EntryType::Regular, path, text.as_bytes(), |_| {})
    }

    pub fn directory(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, b"", |_| {})
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, b"", |header| header.set_link_name_literal(target).unwrap())
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, b"", |header| header.set_link_name_literal(target).unwrap())
    }

    pub fn owned(self, kind: EntryType, path: &str, mode: u32, uid: u64, gid: u64) -> Self {
        self.entry(kind, path, b"", |header| {
            header.set_mode(mode);
            header.set_uid(uid);
            header.set_gid(gid);
        })
    }

    /// Records for the next entry.
    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let mut data = Vec::new();
        for (key, value) in records {
            let rest = key.len() + value.len() + 3;
            let length = (rest..).find(|length| rest + length.to_string().len() == *length).unwrap();
            data.extend([format!("{length} {key}=").as_bytes(), value, b"\n"].concat());
        }
        self.entry(EntryType::XHeader, "pax", &data, |_| {})
    }
}

pub fn layer() -> Layer {
    Layer::default()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Bytes that do not compress.
pub fn noise(size: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| (state >> 56) as u8).take(size).collect()
}

pub fn configuration(diff_ids: &[String]) -> Value {
    json!({"os": "linux", "architecture": "amd64", "config": {}, "rootfs": {"type": "layers", "diff_ids": diff_ids}})
}

/// A temporary directory with an OCI layout in `oci`.
pub struct Layout(TempDir);

impl Layout {
    pub fn new() -> Self {
        let layout = Self(TempDir::new().unwrap());
        shell(layout.path(), r#"mkdir -p oci/blobs/sha256; echo '{"imageLayoutVersion":"1.0.0"}' > oci/oci-layout"#);
        layout
    }

    pub fn of(layers: &[Layer]) -> Self {
        let layout = Self::new();
        layout.tag(&[layout.image(layers, |_| {})]);
        layout
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn blob_path(&self, digest: &str) -> PathBuf {
        self.path().join("oci/blobs").join(digest.replace(':', "/"))
    }

    pub fn blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        std::fs::write(self.blob_path(&digest(bytes)), bytes).unwrap();
        json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
    }

    pub fn layer(&self, bytes: &[u8]) -> Value {
        let suffix = if bytes.starts_with(b"\x1f\x8b") { "+gzip" } else { "" };
        self.blob(&format!("application/vnd.oci.image.layer.v1.tar{suffix}"), bytes)
    }

    pub fn manifest(&self, configuration: &Value, layers: &[Value]) -> Value {
        let config = self.blob("application/vnd.oci.image.config.v1+json", configuration.to_string().as_bytes());
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        self.blob(MANIFEST, manifest.to_string().as_bytes())
    }

    /// A manifest of gzipped layers, whose configuration `edit` may change.
    pub fn image(&self, layers: &[Layer], edit: impl Fn(&mut Value)) -> Value {
        let tars = Vec::from_iter(layers.iter().map(|layer| [&layer.0[..], &[0; 1024]].concat()));
        let mut configuration = configuration(&Vec::from_iter(tars.iter().map(|tar| digest(tar))));
        edit(&mut configuration);
        self.manifest(&configuration, &Vec::from_iter(tars.iter().map(|tar| self.layer(&gzip(tar)))))
    }

    /// Makes `entries` the layout's contents, under the tag `image`.
    pub fn tag(&self, entries: &[Value]) {
        let mut entries = entries.to_vec();
        entries[0]["annotations"] = json!({"org.opencontainers.image.ref.name": "image"});
        let index = json!({"schemaVersion": 2, "manifests": entries});
        std::fs::write(self.path().join("oci/index.json"), index.to_string()).unwrap();
    }

    pub async fn open(&self) -> Result<Image, aenv_image::Error> {
        shell(self.path(), "rm -f image.tar; tar -C oci -cf image.tar .");
        Image::from_archive(&self.path().join("image.tar")).await
    }
}
